from dist_repro.process.deadlines import *  # noqa: F403
