"""PyTorch support: the loader, the pinned reduction, virtual ranks, and what sharded models need besides."""

# torch must finish loading first: after `init`, importing it calls back into this package.
try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    from dist_repro.errors import missing_extra

    raise missing_extra("dist_repro.torch", "torch", "torch") from _error

from dist_repro.torch.clipping import clip_grad_norm_
from dist_repro.torch.data.loader import DataLoader
from dist_repro.torch.materializing import materialize
from dist_repro.torch.reduction.ddp_hook import pin_reduction
from dist_repro.torch.virtual.ranks import VirtualRanks

__all__ = ["DataLoader", "VirtualRanks", "clip_grad_norm_", "materialize", "pin_reduction"]
