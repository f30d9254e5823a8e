from dist_repro.trace.segments import *  # noqa: F403
