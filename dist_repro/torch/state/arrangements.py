"""How a model's weights lie in memory. Training changes that with `weight.data = ...`, and loading values does not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Optional

import torch

from dist_repro.checkpoint import layouts, views
from dist_repro.torch.state.tensors import laid_out

#: A weight's layout unless it is contiguous and aligned, and the name of an earlier one whose memory it shares.
Arrangement = tuple[Optional[list[int]], Optional[str]]
PLAIN: Arrangement = None, None


def of(weights: Mapping[str, Any]) -> dict[str, Arrangement]:
    found, first = {}, dict[object, str]()
    for name, weight in weights.items():
        if isinstance(weight, torch.Tensor) and views.is_in_memory(weight):
            is_whole = layouts.span(weight.shape, [*weight.stride(), 0])[0] == weight.numel()
            owner = first.setdefault((weight.data_ptr(), weight.numel(), weight.dtype), name) if is_whole else name
            layout, offset = None, layouts.offset_of(weight)
            if offset or not weight.is_contiguous():
                layout = layouts.of(weight.shape, range(weight.ndim), weight.stride(), offset, weight.element_size())
            found[name] = layout, None if owner == name else owner
    return found


def arranged(weight: torch.Tensor, layout: list[int] | None, owner: torch.Tensor | None) -> torch.Tensor:
    """What is to take a weight's place. Unless it shares the owner's memory, it has the weight's values."""
    own = laid_out(weight.detach(), layout) if layout else weight.detach().clone(memory_format=torch.contiguous_format)
    if owner is None or (owner.numel(), owner.dtype, owner.device) != (own.numel(), own.dtype, own.device):
        return own
    return owner.detach().as_strided(own.shape, own.stride())
