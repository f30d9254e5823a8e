"""PyTorch support: the loader, the pinned reduction and virtual ranks."""

# torch must finish loading first: after `init`, importing it calls back into this package.
try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    from dist_repro.errors import missing_extra

    raise missing_extra("dist_repro.torch", "torch", "torch") from _error

from dist_repro.torch.data.loader import DataLoader
from dist_repro.torch.reduction.ddp_hook import pin_reduction
from dist_repro.torch.virtual.ranks import VirtualRanks

__all__ = ["DataLoader", "VirtualRanks", "pin_reduction"]
