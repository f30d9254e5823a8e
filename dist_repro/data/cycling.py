"""Notices `itertools.cycle(loader)`, which reads one pass and then repeats it from memory, where no resume reaches."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from dist_repro.data.position import Position
from dist_repro.errors import warn


def watched(batches: Iterator[Any], cursor: Position) -> Iterator[Any]:
    """For a loader's `__iter__` to return."""
    # Asking who holds an iterator searches the whole heap, so it is done only where the caller's code has the word.
    caller = sys._getframe(1).f_back
    if caller is None or "cycle" not in caller.f_code.co_names:
        return batches

    def checked() -> Iterator[Any]:
        if cursor.managed and any(type(holder) is itertools.cycle for holder in gc.get_referrers(itself())):
            warn(
                f"itertools.cycle repeats the batches that it first read from loader {cursor.name!r}, and after a "
                "resume those are others. Use a generator with `while True: yield from loader`, which also shuffles "
                "each pass anew."
            )
        yield from batches

    iterator = checked()
    itself = weakref.ref(iterator)
    return iterator
