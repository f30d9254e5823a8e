"""Iterable datasets in our loader."""
