"""Says whether two arrays differ, and by how much, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Callable, Literal

import numpy as np
from numpy.typing import NDArray

#: The elements that are compared at a time.
_PIECE = 1 << 17
#: Overlapping views can make any number of elements of a few bytes. This many take minutes.
_MAX_ELEMENTS = 1 << 38


def numbers(raw: NDArray[Any], dtype: str) -> NDArray[Any] | None:
    """The values of raw elements, or None for a type that NumPy lacks or that is no number."""
    if dtype == "bfloat16":
        return np.frombuffer(raw.view("<u2").astype("<u4") << 16, "<f4")
    return raw.view(dtype) if dtype in np.sctypeDict and np.dtype(dtype).kind in "biufc" else None


def pieces(*arrays: NDArray[Any], order: Literal["C", "K"] = "K") -> Iterator[Any]:
    """Flat pieces of arrays of one shape. With "K" they come in the order that suits the memory."""
    if arrays[0].size > _MAX_ELEMENTS:
        raise ValueError(f"a tensor has {arrays[0].size:,} elements")
    quick = [array.view(f"u{array.itemsize}") if array.itemsize in (1, 2, 4, 8) else array for array in arrays]
    return np.nditer(quick, ["external_loop", "buffered", "zerosize_ok"], order=order, buffersize=_PIECE)


def _distance(a: NDArray[Any], b: NDArray[Any]) -> Any:
    if a.dtype.kind in "iu":  # a float would round the largest ones
        return (np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}")
    with np.errstate(all="ignore"):
        return np.abs(a.astype(np.result_type(a, float)) - b)


def difference(
    left: NDArray[Any], right: NDArray[Any], dtype: str, advance: Callable[[int], None] = lambda size: None
) -> str | None:
    """Describe how the raw elements of two arrays of one shape differ. `advance` is told the bytes done."""
    total, expanded = left.size, [not any(strides) for strides in zip(left.strides, right.strides)]
    once = (*(slice(1) if is_expanded else slice(None) for is_expanded in expanded), ...)
    repeats = math.prod(size for size, is_expanded in zip(left.shape, expanded) if is_expanded)
    count, largest = 0, None
    for ours, theirs in pieces(left[once], right[once]) if left.itemsize else ():
        if (unequal := ours != theirs).any():
            count += repeats * int(np.count_nonzero(unequal))
            a, b = numbers(ours[unequal], dtype), numbers(theirs[unequal], dtype)
            if a is not None and b is not None and dtype != "bool":
                largest = np.maximum(largest or 0.0, _distance(a, b).max())
        advance(ours.nbytes)
    if not count:
        return None
    return f"{count:,} of {total:,} elements" + ("" if largest is None else f", by at most {largest:.3g}")
