"""torch objects and tensors in a checkpoint."""
