"""The launcher's side of `dist-repro verify`: running a command several times, and judging it."""
