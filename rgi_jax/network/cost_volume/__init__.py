"""The cost-volume network: from the peaks of one or more positions to hypotheses of the room."""
