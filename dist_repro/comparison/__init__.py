"""Where two runs or two checkpoints part, and why."""
