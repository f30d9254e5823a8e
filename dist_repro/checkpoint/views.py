"""Finds the array whose memory another one shares, so that after a resume a write to either still changes both.

A view's place in its base is a shape, strides, an offset and a dtype. For an array of NumPy they are in bytes. For a
tensor they are in elements, and the dtype is None.
"""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Callable

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint import layouts, leaves

_FEW = 8


def is_in_memory(array: Any) -> bool:
    if type(array) is np.ndarray:
        return array.size > 0 and array.dtype.kind in "biufc"
    if type(array).__name__ not in ("Tensor", "Parameter") or not leaves.is_array(array) or array.is_nested:
        return False
    is_plain = str(array.layout) == "torch.strided" and not (array.is_quantized or array.is_conj() or array.is_neg())
    return bool(is_plain and array.numel() and array.data_ptr())


def _allocation(array: Any) -> int:
    """The address at which the memory that it lies in begins."""
    while isinstance(array, np.ndarray) and leaves.is_array(array.base):
        array = array.base
    return _address(array) if isinstance(array, np.ndarray) else int(array.untyped_storage().data_ptr())


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def _bounds(array: Any) -> tuple[int, int]:
    size = array.itemsize
    strides = array.strides if isinstance(array, np.ndarray) else [stride * size for stride in array.stride()]
    length, start = layouts.span(array.shape, [*strides, 0])
    return _address(array) - start, _address(array) - start + length - 1 + size


def _covers(base: Any, view: Any) -> bool:
    """A base has no gaps, so that a checkpoint holds all of its memory."""
    if not 0 <= _address(view) - _address(base) < base.nbytes:  # as for nearly every row of a buffer
        return False
    (start, end), (first, last) = _bounds(base), _bounds(view)
    is_dense = start == _address(base) and end - start == base.nbytes
    is_alike = str(base.dtype).removeprefix("torch.") == str(view.dtype).removeprefix("torch.")
    return is_dense and is_alike and start <= first and last <= end


def parent(value: Any) -> Any:
    """The array that this one was cut from, if it remembers that. `Bases` finds more, but must be given them."""
    if type(value) is np.ndarray:
        return value.base if type(value.base) is np.ndarray and value.base.flags.c_contiguous else None
    base: Any = getattr(value, "_base", None) if leaves.is_array(value) and type(value).__name__ == "Tensor" else None
    return base if type(base).__name__ == "Tensor" and base.dtype == value.dtype else None


def _is_view(value: Any) -> bool:
    return is_in_memory(value) and getattr(value, "base" if type(value) is np.ndarray else "_base") is not None


def _holds_view(value: Any, depth: int = 2) -> bool:
    """Judged by its first few items or attributes."""
    if type(value) in (list, tuple, deque):
        held = value
    else:
        held = dict.values(value if issubclass(type(value), dict) else objects.attributes_of(value))
    first = list(itertools.islice(held, _FEW))  # at once, since another thread may be changing it
    return any(_is_view(one) or (depth > 1 and _holds_view(one, depth - 1)) for one in first)


def turn(value: Any) -> tuple[int, int]:
    """A key that sorts views, and what holds some, after their bases. Other values stay in their order."""
    return (2, -value.nbytes) if _is_view(value) else (int(_holds_view(value)), 0)


class Bases:
    """The arrays that a resume puts back, or that the script has built itself, by their memory."""

    def __init__(self, existing: Callable[[], Iterable[object]]) -> None:
        """`existing` gives those that are there before any view is made. It is called only if it is needed."""
        self._find: Callable[[], Iterable[object]] | None = existing
        self._existing: dict[int, list[Any]] = {}
        #: Of the others in one allocation, only the largest is kept: a buffer may have a million of its rows.
        self._largest: dict[int, Any] = {}

    def add(self, array: Any) -> Any:
        """Note one that is being saved, and return its base, or None. A trainable tensor must come back as a leaf."""
        if not is_in_memory(array):
            return None
        for other in filter(is_in_memory, self._find() if self._find else ()):
            self._existing.setdefault(_allocation(other), []).append(other)
        self._find, key = None, _allocation(array)
        if array.nbytes > (largest := self._largest.setdefault(key, array)).nbytes:
            self._largest[key] = largest = array
        if type(array).__name__ == "Parameter" or (getattr(array, "requires_grad", False) and array.is_leaf):
            return None
        for other in self._existing.get(key, ()):
            if _covers(other, array):
                return other
        return largest if largest is not array and _covers(largest, array) else None

    def inside(self, base: Any) -> list[Any]:
        """The existing tensors that lie in an array that has been added, as weights do in a flat buffer."""
        others = self._existing.get(_allocation(base), ()) if is_in_memory(base) else ()
        tensors = (one for one in others if not isinstance(one, np.ndarray) and one.nbytes < base.nbytes)
        return [tensor for tensor in tensors if _covers(base, tensor)]

    def flat_buffers(self) -> list[Any]:
        """The arrays that have been added, and may have such tensors inside."""
        return [base for key, base in self._largest.items() if key in self._existing]


def place(base: Any, view: Any) -> list[object]:
    offset = _address(view) - _address(base)
    if isinstance(view, np.ndarray):
        return [view.shape, view.strides, offset, view.dtype.str]
    return [tuple(view.shape), view.stride(), offset // view.itemsize, None]


def at(base: Any, shape: Any, strides: Any, offset: int, dtype: Any) -> Any:
    """The view that has this place."""
    if dtype is not None:
        whole = base if isinstance(base, np.ndarray) else base.detach().numpy()
        return np.ndarray(shape, dtype, whole.transpose(layouts.memory_order(whole.strides)), offset, strides)
    whole = sys.modules["torch"].from_numpy(base) if isinstance(base, np.ndarray) else base.detach()
    return whole.as_strided(shape, strides, whole.storage_offset() + offset)


def move(tensor: Any, base: Any, *place: Any) -> bool:
    """Give a tensor that place for its memory, and return whether it fits there."""
    if not (is_in_memory(tensor) and is_in_memory(base)):
        return False
    with suppress(RuntimeError):  # the base has another size
        view = at(base, *place)
        if (view.shape, view.dtype, view.device) == (tensor.shape, tensor.dtype, tensor.device):
            tensor.data = view
            return True
    return False
