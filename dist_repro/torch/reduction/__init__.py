"""Averages gradients across ranks in a fixed order."""
