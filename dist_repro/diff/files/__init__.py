"""Reads other programs' files into values that can be compared. It needs no framework, and runs no code of theirs."""
