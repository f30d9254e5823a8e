from dist_repro.checkpoint.manifest import *  # noqa: F403
