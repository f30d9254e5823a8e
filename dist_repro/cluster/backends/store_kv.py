from dist_repro.cluster.backends.torch_store import *  # noqa: F403
