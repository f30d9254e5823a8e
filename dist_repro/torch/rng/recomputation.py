from dist_repro.torch.recomputation import *  # noqa: F403
