"""Reads iterable datasets, in logical shards."""
