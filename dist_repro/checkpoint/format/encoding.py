from dist_repro.checkpoint.encoding import *  # noqa: F403
