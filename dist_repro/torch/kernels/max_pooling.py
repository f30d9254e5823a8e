"""The ops that send values back to where max pooling found them. Overlapping windows may have found the same place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dist_repro.torch import private


def _add_at(indices: Tensor, gradient: Tensor, source: Tensor, axes: int, layout: torch.memory_format) -> Tensor:
    """Each index is a place in the last axes of the source."""
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    total = gradient.new_zeros(*source.shape[:-axes], math.prod(source.shape[-axes:]), dtype=dtype)
    total.scatter_add_(-1, indices.flatten(-axes), gradient.flatten(-axes).to(dtype))
    return total.view(source.shape).to(source.dtype).contiguous(memory_format=layout)


def adaptive_max_pool2d_backward(gradient: Tensor, source: Tensor, indices: Tensor) -> Tensor:
    return _add_at(indices, gradient, source, 2, private.memory_format(source))


def adaptive_max_pool3d_backward(gradient: Tensor, source: Tensor, indices: Tensor) -> Tensor:
    return _add_at(indices, gradient, source, 3, torch.contiguous_format)


def max_pool3d_backward(gradient: Tensor, source: Tensor, *options: Any) -> Tensor:
    """The last option is the indices, and the others follow from them."""
    layout = private.memory_format(source) if source.dim() == 5 else torch.contiguous_format
    return _add_at(options[-1], gradient, source, 3, layout)


def max_unpool2d(values: Tensor, indices: Tensor, output_size: Sequence[int]) -> Tensor:
    if values.dim() not in (3, 4) or values.shape != indices.shape or len(output_size) != 2:
        raise RuntimeError(
            "max_unpool2d takes values of 3 or 4 dimensions, indices of the same shape, and a height and a width. It "
            f"got the shapes {list(values.shape)} and {list(indices.shape)}, and the size {list(output_size)}."
        )
    output = values.new_zeros(*values.shape[:-2], *output_size)
    output.flatten(-2).scatter_(-1, indices.flatten(-2), values.flatten(-2))
    return output
