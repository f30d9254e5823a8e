from dist_repro.rng.streams import *  # noqa: F403
