from dist_repro.checkpoint.store_kinds import *  # noqa: F403
