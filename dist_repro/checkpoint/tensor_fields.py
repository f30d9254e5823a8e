"""What a tensor of torch has besides its values. These count as its attributes, and one that is not set is left out."""

from __future__ import annotations

from typing import Any

from dist_repro.checkpoint import classes, leaves

STRIDES = "<strides>"
#: Those that a stored copy of a tensor has, and all that any tensor may come to have.
IN_A_COPY = ("requires_grad", STRIDES)
BUILT_IN = (*IN_A_COPY, "grad")


def _is_plain(value: object) -> bool:
    return type(value).__name__ in ("Tensor", "Parameter") and leaves.is_array(value)


def _is_data(value: object) -> bool:
    """Code or a resource on a tensor must not keep its values out of a checkpoint."""
    cls = type(value)
    is_launchs = classes.belongs_to_launch(cls, is_users=classes.is_users(cls))
    return leaves.is_array(value) or cls in (bool, int, float, str, type(None)) or not (callable(value) or is_launchs)


def added(tensor: Any) -> dict[str, Any]:
    """Those that a stored copy of it lacks."""
    if not _is_plain(tensor):
        return {}
    found = {name: value for name, value in vars(tensor).items() if not name.startswith("_") and _is_data(value)}
    return {**found, "grad": tensor.grad} if tensor.is_leaf and tensor.grad is not None else found


def of(tensor: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if _is_plain(tensor):
        if tensor.requires_grad and tensor.is_leaf:
            found["requires_grad"] = True
        if str(tensor.layout) == "torch.strided" and not tensor.is_nested and not tensor.is_contiguous():
            found[STRIDES] = tensor.stride()
    return found | added(tensor)
