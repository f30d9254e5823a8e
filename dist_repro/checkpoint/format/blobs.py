from dist_repro.checkpoint.blobs import *  # noqa: F403
