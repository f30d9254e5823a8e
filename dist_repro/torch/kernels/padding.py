"""The backward passes of reflected and replicated padding, which fold each margin back onto the values it repeats."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def _fold(gradient: Tensor, source: Tensor, padding: Sequence[int], *, reflect: bool) -> Tensor:
    margins = [max(margin, 0) for margin in padding]
    # A negative margin has cut the source, and that part gets zeros.
    cuts = [margin - given for margin, given in zip(margins, padding)]
    total = torch.constant_pad_nd(gradient, cuts) if any(cuts) else gradient
    for number, (left, right) in enumerate(zip(margins[::2], margins[1::2])):
        axis = -1 - number
        length = source.shape[axis]
        before, middle, after = total.split([left, length, right], axis)
        total = middle.clone(memory_format=torch.contiguous_format)
        if reflect:
            total.narrow(axis, 1, left).add_(before.flip(axis))
            total.narrow(axis, length - 1 - right, right).add_(after.flip(axis))
        else:
            total.narrow(axis, 0, 1).add_(before.sum(axis, keepdim=True))
            total.narrow(axis, length - 1, 1).add_(after.sum(axis, keepdim=True))
    return total


def reflection_backward(gradient: Tensor, source: Tensor, padding: Sequence[int]) -> Tensor:
    return _fold(gradient, source, padding, reflect=True)


def replication_backward(gradient: Tensor, source: Tensor, padding: Sequence[int]) -> Tensor:
    return _fold(gradient, source, padding, reflect=False)
