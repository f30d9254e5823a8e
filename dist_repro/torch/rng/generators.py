from dist_repro.torch.generators import *  # noqa: F403
