from dist_repro.torch.splits import *  # noqa: F403
