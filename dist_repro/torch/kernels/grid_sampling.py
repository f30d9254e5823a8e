"""The backward pass of `grid_sample` in 2-D. Each sample has read 1, 4 or 16 pixels, which are taken in turn."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dist_repro.torch.kernels.resampling import CUBIC, cubic

#: torch's numbers for `mode` and for `padding_mode`.
_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2


class _Tap(NamedTuple):
    """One of the rows or columns that the samples have read. Each tensor has a value for each sample."""

    number: Tensor
    outside: Tensor
    weight: Tensor
    #: The derivative of the weight by the grid's coordinate.
    slope: Tensor


class _Axis(NamedTuple):
    size: int
    padding_mode: int
    align_corners: bool

    def taps(self, coordinates: Tensor, mode: int) -> list[_Tap]:
        if self.align_corners:
            positions, rate = (coordinates + 1) / 2 * (self.size - 1), (self.size - 1) / 2
        else:
            positions, rate = ((coordinates + 1) * self.size - 1) / 2, self.size / 2
        if mode == _BILINEAR:
            positions, direction = self._padded(positions)
            first = positions.floor()
            past, slope = positions - first, direction * rate
            return [self.tap(first, 1 - past, -slope), self.tap(first + 1, past, slope)]
        places = positions.floor() + torch.arange(-1, 3, device=positions.device)[:, None]
        distances = positions - places
        return list(map(self.tap, self._padded(places)[0], cubic(distances), _cubic_slope(distances) * rate))

    def tap(self, place: Tensor, weight: Tensor, slope: Tensor) -> _Tap:
        index = place.nan_to_num().clamp_(0, self.size - 1)
        return _Tap(index.long(), index != place, weight, slope)

    def _padded(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The positions that the padding repeats there, and their derivative, which is 1, -1 or 0."""
        direction = torch.ones_like(positions)
        if self.padding_mode == _REFLECTION and self.size > 1:
            edge, span = (0, self.size - 1) if self.align_corners else (-0.5, self.size)
            phase = (positions - edge).abs().fmod_(2 * span)
            going_back = phase >= span
            direction.masked_fill_(going_back != (positions < edge), -1)
            positions = torch.where(going_back, 2 * span - phase, phase) + edge
        if self.padding_mode != _ZEROS:
            direction.masked_fill_((positions <= 0) | (positions >= self.size - 1), 0)
            positions = positions.clamp(0, self.size - 1)
        return positions, direction


def _cubic_slope(distance: Tensor) -> Tensor:
    d = distance.abs()
    near, far = (3 * (CUBIC + 2) * d - 2 * (CUBIC + 3)) * d, ((3 * d - 10) * d + 8) * CUBIC
    return torch.where(d < 1, near, far) * distance.sign()


def _nearest_taps(grid: Tensor, down: _Axis, across: _Axis) -> tuple[list[_Tap], list[_Tap]]:
    """The forward pass rounds in its own way, so it is asked: it samples an image of its pixels' rows and columns."""
    numbers = (torch.arange(1, axis.size + 1, dtype=grid.dtype, device=grid.device) for axis in (down, across))
    image = torch.stack(torch.meshgrid(*numbers, indexing="ij")).expand(len(grid), -1, -1, -1)
    found = torch.grid_sampler_2d(image, grid, _NEAREST, down.padding_mode, down.align_corners) - 1
    rows, columns = found.movedim(1, 0).flatten(1)
    weight, slope = torch.ones_like(rows), torch.zeros_like(rows)
    return [down.tap(rows, weight, slope)], [across.tap(columns, weight, slope)]


def backward(
    gradient: Tensor,
    image: Tensor,
    grid: Tensor,
    mode: int,
    padding_mode: int,
    align_corners: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:
    """Return the gradients of the image and of the grid. As in torch, only the first may be left out."""
    if not gradient.numel():
        return image.new_zeros(image.shape) if wanted[0] else None, grid.new_zeros(grid.shape)
    count, channels, height, width = image.shape
    dtype = torch.promote_types(image.dtype, torch.float32)
    down, across = _Axis(height, padding_mode, align_corners), _Axis(width, padding_mode, align_corners)
    if mode == _NEAREST:
        rows, columns = _nearest_taps(grid.to(dtype), down, across)
    else:
        x, y = grid.to(dtype).reshape(-1, 2).unbind(1)
        rows, columns = down.taps(y, mode), across.taps(x, mode)

    # With the channels last, a pixel is a row, and one index moves all its channels.
    samples, pixels = (one.movedim(1, -1).to(dtype).contiguous().view(-1, channels) for one in (gradient, image))
    first_rows = torch.arange(len(samples), device=grid.device) // (len(samples) // count) * height
    of_pixels, of_grid = torch.zeros_like(pixels) if wanted[0] else None, samples.new_zeros(len(samples), 2)
    for row, column in itertools.product(rows, columns):
        index, outside = (first_rows + row.number) * width + column.number, (row.outside | column.outside)[:, None]
        if of_pixels is not None:
            of_pixels.index_add_(0, index, (samples * (row.weight * column.weight)[:, None]).masked_fill_(outside, 0))
        if mode != _NEAREST:
            slopes = torch.stack([column.slope * row.weight, row.slope * column.weight], 1)
            of_grid += (pixels.index_select(0, index).mul_(samples).sum(1, keepdim=True) * slopes).masked_fill_(
                outside, 0
            )
    if of_pixels is not None:
        of_pixels = of_pixels.view(count, height, width, channels).movedim(-1, 1).to(image.dtype).contiguous()
    return of_pixels, of_grid.view(grid.shape).to(grid.dtype)


def cudnn_backward(image: Tensor, grid: Tensor, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
    """`grid_sample` goes to cuDNN when it has these options."""
    return backward(gradient, image, grid, _BILINEAR, _ZEROS, align_corners=True, wanted=(True, True))
