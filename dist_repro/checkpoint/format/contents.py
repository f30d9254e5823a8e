from dist_repro.checkpoint.contents import *  # noqa: F403
