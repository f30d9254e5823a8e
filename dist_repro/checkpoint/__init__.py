"""Checkpoints: the encoding, the files, and moving them between ranks. docs/format.md has the format."""
