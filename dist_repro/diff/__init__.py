"""`dist-repro diff`: where two runs or two checkpoints part, and why."""
