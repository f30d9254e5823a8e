"""Python's own iterators that count, and what they read from.

In `enumerate(run.steps(loader))` the count is outside our iterator, and out of the script's reach too. So it is found
through the garbage collector, and set in the object's memory.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import operator
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any, Callable

from dist_repro import objects
from dist_repro.errors import ReproError

SEQUENCE_ITERATORS: tuple[type, ...] = (
    type(iter(range(0))),
    type(iter(range(1 << 70))),
    type(iter([])),
    type(iter(())),
)
_WRAPPERS = (enumerate, itertools.islice, itertools.cycle, zip)


class _Enumerate(ctypes.Structure):
    _fields_ = (("count", ctypes.c_ssize_t),)


class _Slice(ctypes.Structure):
    #: `next` is the index of the next item to give, `count` that of the next to read, and a `stop` of -1 is none.
    _fields_ = (("source", ctypes.c_void_p), *((name, ctypes.c_ssize_t) for name in ("next", "stop", "step", "count")))


def _fields(counter: object) -> Any:
    return (_Enumerate if type(counter) is enumerate else _Slice).from_address(id(counter) + object.__basicsize__)


@functools.cache
def _check_layout() -> None:
    counted, cut = enumerate("a", 7), itertools.islice("a", 2, 9, 3)
    if (_fields(counted).count, _fields(cut).next, _fields(cut).stop, _fields(cut).step) != (7, 2, 9, 3):
        raise ReproError("This Python keeps the counts of enumerate and islice in a new way. Upgrade dist_repro.")


def fields(counter: object) -> Any:
    """The numbers inside an `enumerate` or an `islice`, to read and to write while it is alive."""
    _check_layout()
    return _fields(counter)


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")


def sources(iterator: object, depth: int = 6) -> Iterator[Any]:
    """Yield the iterator, and all that it reads from."""
    yield iterator
    held = gc.get_referents(iterator) if depth and type(iterator) not in SEQUENCE_ITERATORS else []
    frames = [one for one in held if type(one) is FrameType]  # before Python 3.11, a generator holds only that
    groups = [one for one in held if type(one) in (tuple, dict) and len(one) <= 32]
    for source in [*held, *gc.get_referents(*frames, *groups)]:
        if is_iterator(source) and not isinstance(source, type):
            yield from sources(source, depth - 1)


def is_calling(generator: object) -> bool:
    """A generator that is running hides what it reads, but it must be on the way to us."""
    return type(generator) is GeneratorType and generator.gi_running


def around(is_ours: Callable[[object], bool]) -> list[tuple[Any, bool]]:
    """The `enumerate`, `islice`, `cycle` and `zip` objects that are asking our iterator for an item, innermost first.

    Each comes with whether it is sure to get just that item, and not what a generator of the user's makes of it.
    It scans the heap.
    """
    found = []
    for wrapper in [one for one in gc.get_objects() if type(one) in _WRAPPERS]:
        for distance, source in enumerate(sources(wrapper)):
            if is_ours(source) or is_calling(source):
                passes_on = is_ours(source) or objects.is_machinery(source.gi_frame.f_globals)
                found.append((not is_ours(source), distance, wrapper, passes_on))
                break
    return [(wrapper, passes_on) for *_, wrapper, passes_on in sorted(found, key=operator.itemgetter(0, 1))]
