"""Where checkpoints are committed: on a disk, or in an object store."""
