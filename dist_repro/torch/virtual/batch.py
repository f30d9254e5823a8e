from dist_repro.torch.virtual.loop import *  # noqa: F403
