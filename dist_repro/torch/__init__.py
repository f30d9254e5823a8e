"""PyTorch support: the loader and the pinned reduction."""

# torch must finish loading first: after `init`, importing it calls back into this package.
try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    from dist_repro.errors import missing_extra

    raise missing_extra("dist_repro.torch", "torch", "torch") from _error

from dist_repro.torch.loader import DataLoader
from dist_repro.torch.reduction import pin_reduction

__all__ = ["DataLoader", "pin_reduction"]
