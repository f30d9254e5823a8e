"""Fingerprints of each step, their files, and where two runs part."""
