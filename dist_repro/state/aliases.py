"""Restores what a dict or list in `state` holds, so that the program's other references to it stay good.

With `dict(extra={"ema": ema})`, a script may go on using the name `ema`, so a resume has to write into that tensor.
But an item that the script has since replaced must be replaced again: the first one may have been a view of the
model's weights. So each save records which items are still those that the `Run` was given.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from dist_repro import objects
from dist_repro.checkpoint.encoding import MAX_DEPTH
from dist_repro.errors import ReproError

#: The keys and indices that lead to an item.
Place = tuple[object, ...]

_SEQUENCES = (list, deque, tuple)
_REFILLABLE = (dict, list, deque, set, bytearray)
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
        if node.path and (isinstance(node.value, _REFILLABLE) or _is_array(node.value)):
            yield node.path, node.value


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, (dict, set)):
        container.update(contents)
    else:
        container.extend(contents)


def written_into(original: Any, saved: Any) -> object:
    """Write the saved contents into the original and return it. If they do not fit, return the saved value."""
    if type(original) is not type(saved):
        return saved
    if not _is_array(original):
        if not hasattr(original, "clear"):  # such as a torch.device
            return saved
        _refill(original, saved)
        return original
    if (original.shape, original.dtype) == (saved.shape, saved.dtype):
        with suppress(ValueError, RuntimeError):  # it is read-only, so training has not changed it either
            original[...] = saved
            return original
    return saved


class Originals:
    """The arrays and containers inside one container, as it was given."""

    def __init__(self, container: object) -> None:
        self._container = container
        self._items = dict(_mutable_items(container))

    def remaining(self) -> list[Place]:
        """The places that still hold their first item. Replaced items are forgotten, since they may be large."""
        self._items = {place: item for place, item in _mutable_items(self._container) if self._items.get(place) is item}
        return list(self._items)

    def restore(self, saved: object, remaining: Collection[Place]) -> None:
        """Refill the container. At the places in the saved run's `remaining`, the original objects are written into."""
        originals = {place: self._items[place] for place in remaining if place in self._items}

        def merged(value: Any, place: Place) -> object:
            if children := _children(value):
                holder: Any = list(value) if type(value) is tuple else value
                for key, item in children:
                    holder[key] = merged(item, (*place, key))
                value = tuple(holder) if type(value) is tuple else holder
            return written_into(originals[place], value) if place in originals else value

        _refill(self._container, merged(saved, ()) if originals else saved)
