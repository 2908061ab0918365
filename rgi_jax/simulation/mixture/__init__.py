"""The training mixture: random arrays, rooms and devices, wider than any one setting."""
