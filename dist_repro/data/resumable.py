from dist_repro.data.reader import *  # noqa: F403
