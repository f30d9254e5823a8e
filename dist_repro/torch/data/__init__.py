"""The loader and its two readers."""
