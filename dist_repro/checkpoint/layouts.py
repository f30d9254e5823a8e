"""How an array lies in memory. Kernels choose their order of sums by that, so a resume gives each array its own back.

A checkpoint stores only an array's values, densely and in their `order`. A slice or an expanded array also has a
`layout`: its strides, and then its offset from an aligned address, all in elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dist_repro.checkpoint.blobs import ALIGNMENT

#: The bytes of alignment that are kept for a row that is shorter than `ALIGNMENT`.
_OF_SHORT_ROWS = 16


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes from slowest to fastest."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def offset_of(tensor: Any) -> int:
    """How many elements it begins after an aligned address."""
    return int(tensor.storage_offset() % (ALIGNMENT // tensor.element_size())) if tensor.numel() > 1 else 0


def of_stacked(row: Any) -> list[int] | None:
    """For contiguous tensors like this one, when they are the rows of another."""
    offset = offset_of(row)
    return [row.numel() + -row.numel() % (ALIGNMENT // row.element_size()), *row.stride(), offset] if offset else None


def of(shape: Sequence[int], order: Sequence[int], strides: Sequence[int], offset: int, size: int) -> list[int] | None:
    """None for an array that its `order` describes. `size` is the bytes of one element."""
    dense, extent = [0] * len(shape), 1
    for axis in reversed(order):
        dense[axis], extent = extent, extent * shape[axis]
    if not extent or (list(strides) == dense and not offset):
        return None
    return [*_narrowed(shape, strides, size), offset]


def _narrowed(shape: Sequence[int], strides: Sequence[int], size: int) -> list[int]:
    """Strides with smaller gaps, so that a column does not need the memory of its whole matrix again.

    Each gap remains one, and each row keeps its alignment. Windows that overlap are left as they are.
    """
    narrowed, extent, narrow_extent = list(strides), 1, 1
    for axis in reversed(memory_order(strides)):
        stride = abs(strides[axis])
        if stride < extent:
            if stride and shape[axis] > 1:
                return list(strides)
            continue
        period = max(1, (ALIGNMENT if narrow_extent * size >= ALIGNMENT else _OF_SHORT_ROWS) // size)
        narrow = narrow_extent + (0 if stride == extent else (stride - narrow_extent - 1) % period + 1)
        narrowed[axis] = narrow if strides[axis] > 0 else -narrow
        if shape[axis] > 1:
            extent, narrow_extent = stride * shape[axis], narrow * shape[axis]
    return narrowed


def span(shape: Sequence[int], layout: Sequence[int]) -> tuple[int, int]:
    """The elements of memory that an array needs, and the place of its first element among them."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, layout)]
    return layout[-1] + sum(map(abs, reaches)) + 1, layout[-1] - sum(reach for reach in reaches if reach < 0)


def distinct(layout: Sequence[int]) -> tuple[slice, ...]:
    """An index that leaves out the repeats along expanded axes."""
    return tuple(slice(None if stride else 1) for stride in layout[:-1])
