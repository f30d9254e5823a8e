"""Keys, the shuffle, and capturing and re-keying generators."""
