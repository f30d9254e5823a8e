"""The backward passes of average pooling and of resizing.

These ops treat each axis alone: every output is a weighted sum of a few neighbouring inputs, its taps. So the backward
pass goes axis by axis, and adds each output's gradient to its taps. A matrix for each axis would be simpler, but a
long signal's would not fit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Callable, NamedTuple

import torch
from torch import Tensor

from dist_repro.torch import private

#: The parameter of Keys's cubic, in plain resizing and `grid_sample`, and with antialiasing.
CUBIC, _ANTIALIASED_CUBIC = -0.75, -0.5


class _Taps(NamedTuple):
    """Both have a row for each output. An index past either end stands for that end, and a weight of 0 for no tap."""

    indices: Tensor
    weights: Tensor


#: Finds an axis's taps from its number of inputs, a column of its outputs' numbers, and the dtype of the weights.
_Rule = Callable[[int, Tensor, torch.dtype], _Taps]


def _backward(gradient: Tensor, shape: Sequence[int], rules: Sequence[_Rule | None]) -> Tensor:
    """The rules are those of the last axes. None is for an axis that the op leaves as it is."""
    if not gradient.numel():
        return gradient.new_zeros(shape)
    total = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=not any(rules))
    by_axis = {axis: rule for axis, rule in enumerate(rules, -len(rules)) if rule}
    # Axes that shrink come first, so that no result on the way is larger than both ends.
    for axis in sorted(by_axis, key=lambda axis: shape[axis] / gradient.shape[axis]):
        outputs = torch.arange(total.shape[axis], device=total.device)[:, None]
        taps = by_axis[axis](shape[axis], outputs, total.dtype)
        total = _add_to_taps(total.movedim(axis, 0), shape[axis], taps).movedim(0, axis)
    return total


def _add_to_taps(gradient: Tensor, inputs: int, taps: _Taps) -> Tensor:
    """Along the first axis, where `index_add_` moves whole rows."""
    rows = gradient.contiguous().view(len(gradient), 1, -1)
    total = rows.new_zeros(inputs, rows.shape[2])
    at_once = max(1, inputs // len(rows))  # so many taps take no more memory than the gradient or the total
    for indices, weights in zip(
        taps.indices.clamp(0, inputs - 1).split(at_once, 1), taps.weights[:, :, None].split(at_once, 1)
    ):
        shares = (rows * weights).masked_fill_(weights == 0, 0)  # an infinite gradient times 0 is not 0
        total.index_add_(0, indices.flatten(), shares.flatten(0, 1))
    return total.view(inputs, *gradient.shape[1:])


def _finished(total: Tensor, dtype: torch.dtype, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    return total.to(dtype).contiguous(memory_format=layout)


def _run_from(first: Tensor, count: int) -> Tensor:
    return first + torch.arange(count, device=first.device)


# Average pooling


def _adaptive_window(inputs: int, outputs: Tensor, dtype: torch.dtype) -> _Taps:
    count = len(outputs)
    start, end = outputs * inputs // count, ((outputs + 1) * inputs + count - 1) // count
    indices = _run_from(start, math.ceil(inputs / count) + bool(inputs % count))
    return _Taps(indices, (indices < end).to(dtype) / (end - start))


def _adaptive_backward(gradient: Tensor, source: Tensor, axes: int) -> Tensor:
    rules = [_adaptive_window if source.shape[axis] != gradient.shape[axis] else None for axis in range(-axes, 0)]
    return _backward(gradient, source.shape, rules)


def adaptive_avg_pool2d_backward(gradient: Tensor, source: Tensor) -> Tensor:
    return _finished(_adaptive_backward(gradient, source, 2), source.dtype, private.memory_format(source))


def adaptive_avg_pool3d_backward(gradient: Tensor, source: Tensor) -> Tensor:
    return _finished(_adaptive_backward(gradient, source, 3), source.dtype)


def avg_pool3d_backward(
    gradient: Tensor,
    source: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    def window(axis: int, inputs: int, outputs: Tensor, dtype: torch.dtype) -> _Taps:
        size, step, margin = (values[axis % len(values)] for values in (kernel_size, stride or kernel_size, padding))
        indices = _run_from(outputs * step - margin, size)
        inside = (indices >= 0) & (indices < inputs)
        counted = indices < inputs + margin if count_include_pad else inside  # `ceil_mode` may reach past the padding
        return _Taps(indices, inside.to(dtype) / (1 if divisor_override else counted.sum(1, keepdim=True)))

    total = _backward(gradient, source.shape, [partial(window, axis) for axis in range(3)])
    return _finished(total / divisor_override if divisor_override else total, source.dtype)


# Resizing


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp_(min=0)


def cubic(distance: Tensor, a: float = CUBIC) -> Tensor:
    """Keys, "Cubic convolution interpolation for digital image processing", 1981."""
    d = distance.abs().clamp_(max=2)
    return torch.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)


def _spacing(inputs: int, outputs: int, align_corners: bool, scale: float | None) -> float:
    """The distance between two outputs, in inputs."""
    if align_corners:
        return (inputs - 1) / (outputs - 1) if outputs > 1 else 0
    return 1 / scale if scale else inputs / outputs


def _positions(align_corners: bool, scale: float | None, inputs: int, outputs: Tensor, dtype: torch.dtype) -> Tensor:
    """Where the outputs lie among the inputs. They have the forward pass's precision, which long signals show."""
    spacing = _spacing(inputs, len(outputs), align_corners, scale)
    return outputs.to(dtype) * spacing if align_corners else (outputs.to(dtype) + 0.5) * spacing - 0.5


def _linear(align_corners: bool, scale: float | None, inputs: int, outputs: Tensor, dtype: torch.dtype) -> _Taps:
    positions = _positions(align_corners, scale, inputs, outputs, dtype).clamp_(min=0)
    indices = _run_from(positions.long(), 2)
    return _Taps(indices, _triangle(indices - positions))


def _bicubic(align_corners: bool, scale: float | None, inputs: int, outputs: Tensor, dtype: torch.dtype) -> _Taps:
    positions = _positions(align_corners, scale, inputs, outputs, dtype)
    indices = _run_from(positions.floor().long() - 1, 4)
    return _Taps(indices, cubic(indices - positions))


def _antialiased(
    weigh: Callable[[Tensor], Tensor],
    radius: int,
    align_corners: bool,
    scale: float | None,
    inputs: int,
    outputs: Tensor,
    dtype: torch.dtype,
) -> _Taps:
    """The filter widens with the spacing, and its weights inside the image add up to 1."""
    spacing = _spacing(inputs, len(outputs), align_corners, scale)
    centres, width = (outputs.to(dtype) + 0.5) * spacing, max(spacing, 1)
    first = (centres - radius * width + 0.5).long().clamp_(min=0)
    indices = _run_from(first, min(inputs, math.ceil(2 * radius * width) + 1))
    weights = weigh((indices - centres + 0.5) / width) * (indices < inputs)
    sums = weights.sum(1, keepdim=True)
    return _Taps(indices, weights / sums.masked_fill_(sums == 0, 1))


def _resize_backward(rule: Callable[..., _Taps], *, keeps_layout: bool = True) -> Callable[..., Tensor]:
    def backward(
        gradient: Tensor, output_size: Sequence[int], shape: Sequence[int], align_corners: bool, *given: float | None
    ) -> Tensor:
        scales = [*given, None, None, None][: len(output_size)]
        is_copy = list(shape) == list(gradient.shape)  # as in torch's CUDA kernels, whatever the scales
        total = _backward(gradient, shape, [] if is_copy else [partial(rule, align_corners, one) for one in scales])
        layout = private.memory_format(gradient) if keeps_layout else torch.contiguous_format
        return _finished(total, gradient.dtype, layout)

    return backward


linear_backward = _resize_backward(_linear)
bicubic_backward = _resize_backward(_bicubic, keeps_layout=False)
antialiased_bilinear_backward = _resize_backward(partial(_antialiased, _triangle, 1))
antialiased_bicubic_backward = _resize_backward(
    partial(_antialiased, partial(cubic, a=_ANTIALIASED_CUBIC), 2), keeps_layout=False
)
