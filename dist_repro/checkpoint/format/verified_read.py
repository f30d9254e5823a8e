from dist_repro.checkpoint.verified_read import *  # noqa: F403
