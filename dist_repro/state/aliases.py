"""Restores what a dict or list in `state` holds, so that the program's other references to it stay good.

With `dict(extra={"ema": ema})`, a script may go on using the name `ema`, so a resume has to write into that tensor.
But an item that the script has since replaced must be replaced again: the first one may have been a view of the
model's weights. So each save records which items are still those that the `Run` was given.
"""

from __future__ import annotations

import enum
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.checkpoint.encoding import MAX_DEPTH
from dist_repro.checkpoint.unpacking import note_if_set
from dist_repro.errors import ReproError
from dist_repro.process import memory

#: The keys and indices that lead to an item.
Place = tuple[object, ...]

_SEQUENCES = (list, deque, tuple)
REFILLABLE = (dict, list, deque, set, bytearray)
_PIECE = 16 << 20
_SCALARS = frozenset({type(None), bool, int, float, str})


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__setitem__")


def _children(value: object) -> list[tuple[object, object]]:
    items = value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, _SEQUENCES) else ())
    return [(key, item) for key, item in items if type(item) not in _SCALARS]


def _mutable_items(container: object) -> Iterator[tuple[Place, object]]:
    """The arrays and containers inside one. An item that stands at several places is listed at each."""

    def inside(node: objects.Node[Place]) -> list[tuple[Place, object]]:
        return [((key,), item) for key, item in _children(node.value)]

    # The encoder refuses what lies deeper, with the reason.
    for node in objects.walk([((), container)], inside, max_depth=MAX_DEPTH, depth_first=True, enter_again=True):
        if not node.is_first and any(node.value is above.value for above in node.ancestors()):
            raise ReproError(
                "contains itself, which a checkpoint cannot store. Refer to its items by name or by number."
            )
        if node.path and (isinstance(node.value, REFILLABLE) or _is_array(node.value)):
            yield node.path, node.value


def refill(container: Any, contents: Any) -> None:
    """No code of a subclass runs, since that may count what it is given, or refuse it."""
    base = classes.base_of(type(container)) or type(container)
    base.clear(note_if_set(container))
    if base is OrderedDict:
        for key, item in contents.items():
            OrderedDict.__setitem__(container, key, item)
    else:
        (base.update if issubclass(base, (dict, set)) else base.extend)(container, contents)


def _move(original: Any, saved: Any) -> None:
    """Copy piece by piece, and give each piece's memory back, so that the two are never both whole."""
    count = max(1, len(saved) * _PIECE // saved.nbytes)
    for start in range(0, len(saved), count):
        original[start : start + count] = piece = saved[start : start + count]
        memory.release(piece.ctypes.data if isinstance(piece, np.ndarray) else piece.data_ptr(), piece.nbytes)


def _is_one_block(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.c_contiguous and not array.dtype.hasobject and array.nbytes > _PIECE
    return type(array).__name__ == "Tensor" and array.is_cpu and array.is_contiguous() and array.nbytes > _PIECE


def written_into(original: Any, saved: Any, *, uses_up: bool = False) -> object:
    """Write the saved contents into the original and return it. If they do not fit, return the saved value."""
    if not _is_array(original):
        if type(original) is type(saved) and isinstance(original, REFILLABLE):
            refill(original, saved)
            return original
    elif isinstance(original, type(saved)) and (original.shape, original.dtype) == (saved.shape, saved.dtype):
        with suppress(ValueError, RuntimeError, TypeError):  # it is read-only, so training has not changed it either
            if uses_up and _is_one_block(saved):
                _move(original, saved)
            elif getattr(original, "is_sparse", False):
                original.copy_(saved)
            else:
                original[...] = saved
            return original
    return saved


def as_built_in(value: Any, depth: int = MAX_DEPTH) -> object:
    """The value with plain tuples for named ones, and without enums' members. Nothing refers to those by identity."""
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections") and depth:
        return {key: as_built_in(item, depth - 1) for key, item in value.items()}
    if (type(value) in (list, deque) or isinstance(value, tuple)) and depth:
        return [as_built_in(item, depth - 1) for item in value]
    return None if isinstance(value, enum.Enum) else value


def _at(container: Any, place: Place) -> object:
    for key in place:
        is_there = key in container if isinstance(container, dict) else isinstance(container, _SEQUENCES)
        if not is_there or (not isinstance(container, dict) and (type(key) is not int or key >= len(container))):
            return None
        container = container[key]
    return container


class Originals:
    """The arrays and containers inside one container, as it was given."""

    def __init__(self, container: object) -> None:
        self._container = container
        self._items = dict(_mutable_items(container))

    def remaining(self) -> list[Place]:
        """The places that still hold their first item. Replaced items are forgotten, since they may be large."""
        self._items = {place: item for place, item in self._items.items() if _at(self._container, place) is item}
        return list(self._items)

    def restore(self, saved: object, remaining: Collection[Place]) -> None:
        """Refill the container. At the places in the saved run's `remaining`, the original objects are written into."""
        originals = {place: self._items[place] for place in remaining if place in self._items}
        above = {place[:length] for place in originals for length in range(len(place))}

        def merged(value: Any, place: Place) -> object:
            if place in above and (children := _children(value)):
                holder: Any = list(value) if isinstance(value, tuple) else value
                for key, item in children:
                    holder[key] = merged(item, (*place, key))
                value = classes.make_tuple(type(value), holder) if isinstance(value, tuple) else holder
            return written_into(originals[place], value) if place in originals else value

        refill(self._container, merged(saved, ()) if originals else saved)
