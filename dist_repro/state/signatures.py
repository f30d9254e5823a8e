"""Cheap signatures of values, to tell within one process whether they have changed."""

from __future__ import annotations

import itertools
from collections import deque
from contextlib import suppress
from types import BuiltinMethodType, MethodType
from typing import Any, Callable

import numpy as np

from dist_repro.rng import global_generators
from dist_repro.state.inspection import INSPECTORS
from dist_repro.trace import fingerprints

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
CONTAINERS = (dict, list, tuple, deque, set, frozenset)

#: The largest value that is saved as a changed attribute, in bytes and in items. A larger one is only sampled.
MAX_BYTES = 64 << 20
MAX_ITEMS = 100_000
#: The most bytes that are hashed, and that are saved, for one entry.
MAX_TOTAL = 256 << 20
#: Of one value's nested items, about so many are looked at. The items of a longer container are sampled.
_NODES = 5000
_SAMPLE = 32


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return True
    return any(inspector.is_tensor(value) for inspector in INSPECTORS.active())


def is_number(value: object) -> bool:
    return type(value) in (int, float) or isinstance(value, (np.integer, np.floating))


def detached(array: Any) -> Any:
    return array.detach() if getattr(array, "requires_grad", False) else array


def array_bytes(array: Any) -> int:
    with suppress(RuntimeError):  # a sparse tensor has no such count
        return int(array.nbytes)
    return 0


class Signer:
    """Signs the values of one walk over an entry. If `quick`, it samples everything but small values."""

    def __init__(self, is_followed: Callable[[object], bool], *, quick: bool = False) -> None:
        self._is_followed, self._quick = is_followed, quick
        self._bytes_left = 1 << 20 if quick else MAX_TOTAL
        self._nodes_left = 0

    def sign(self, value: object) -> object:
        self._nodes_left = _NODES // 10 if self._quick else _NODES
        return self._sign(value, 0)

    def _sign(self, value: Any, depth: int) -> object:
        cls = type(value)
        self._nodes_left -= 1
        if cls in SCALARS:
            return cls, repr(value) if cls is float else value  # NaN does not equal itself
        if isinstance(value, CONTAINERS):
            return cls, len(value), self._items(value, depth + 1)
        if isinstance(value, np.generic):
            return cls, value.tobytes()
        if is_array(value):
            return self._array(value)
        if kind := global_generators.kind_of(value):
            return cls, fingerprints.of(kind.get(value)).result()
        if cls in (MethodType, BuiltinMethodType):
            return id(value.__self__), value.__name__
        return cls if self._is_followed(value) else id(value)  # the attributes of one that is followed count singly

    def _items(self, container: Any, depth: int) -> object:
        if depth > 8 or self._nodes_left <= 0:
            return None
        size = len(container)
        items = itertools.chain.from_iterable(dict.items(container)) if isinstance(container, dict) else container
        if size <= self._nodes_left:
            return tuple([self._sign(item, depth) for item in items])
        if size <= 10 * MAX_ITEMS and not self._quick:
            flat = tuple(items)
            if SCALARS.issuperset(map(type, flat)):
                return hash(flat)
            items = flat[:: size // _SAMPLE + 1]
        elif isinstance(container, (list, tuple)):
            items = container[:: size // _SAMPLE + 1]
        return tuple([self._sign(item, depth) for item in itertools.islice(items, _SAMPLE)])

    def _array(self, array: Any) -> object:
        form, size = (str(array.dtype), tuple(array.shape)), array_bytes(array)
        if isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and array.dtype.hasobject):
            return form
        if size <= min(MAX_BYTES, self._bytes_left) or size <= 1024:
            self._bytes_left -= size
            return form, fingerprints.of(array).result()
        return form, fingerprints.of(array[tuple(slice(None, None, n // 8 + 1) for n in array.shape)]).result()


def measure(value: object) -> int | None:
    """A value's bytes in arrays. None if it is too large to save as an attribute."""
    size, items, stack = 0, 0, [value]
    while stack and size <= MAX_BYTES and items <= MAX_ITEMS:
        value = stack.pop()
        if isinstance(value, CONTAINERS):
            items += len(value)
            if items <= MAX_ITEMS:
                stack += value.values() if isinstance(value, dict) else value
        elif isinstance(value, (str, bytes)):
            size += len(value)
        elif type(value) not in SCALARS and is_array(value):
            size += array_bytes(value)
    return size if size <= MAX_BYTES and items <= MAX_ITEMS else None
