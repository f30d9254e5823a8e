"""The `dist-repro` command: the arguments of its subcommands, and how they print."""
