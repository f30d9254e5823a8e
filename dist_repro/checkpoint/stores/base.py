from dist_repro.checkpoint.store import *  # noqa: F403
