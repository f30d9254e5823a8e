"""The `dist-repro` command, with one module for each subcommand."""
