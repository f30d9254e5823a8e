"""The user's named objects, on their way to and from a checkpoint."""
