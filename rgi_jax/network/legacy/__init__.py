"""The `peaks` architecture, which earlier checkpoints and the released presets need."""
