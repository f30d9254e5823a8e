from dist_repro.rng.global_generators import *  # noqa: F403
