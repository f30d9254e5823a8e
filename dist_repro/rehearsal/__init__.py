"""A script's side of `dist-repro verify`."""
