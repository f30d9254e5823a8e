from dist_repro.checkpoint.tree_diff import *  # noqa: F403
