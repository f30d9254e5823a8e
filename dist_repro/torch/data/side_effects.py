"""Tells what fetching a batch changes in a dataset: a cache, which does no harm, or state that batches depend on.

Both ways fetch a batch a second time and compare. That fetch is then undone.

Without workers, that is done for batches 1, 2, 16 and 256, if the first fetch has changed the dataset. What only the
first fetch changes is a cache, as long as both give the same batch and make the same random draws. A cache stays out
of checkpoints, unless it is under 64 KiB.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Callable, TypeVar

from dist_repro.state.heap import CONTENTS, Boundary, signature_of
from dist_repro.state.signatures import Effort
from dist_repro.state.snapshots import Snapshot
from dist_repro.trace import fingerprints

T = TypeVar("T")

#: A worker must read little, since each page that it touches is copied. It cannot use a GPU.
_IN_WORKER = Effort(1 << 16, is_glance=True, reads_devices=False)
_IN_PROCESS = _IN_WORKER._replace(most_bytes=64 << 20)
#: The batches of a launch at which we look for caches. The first may have been fetched before, for a look at it.
_WATCHED = (1, 2, 16, 256)


def _differing(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [path for path in {**before, **after} if before.get(path) != after.get(path)]


def _snapshot(roots: Mapping[str, object], effort: Effort, changed: Collection[str]) -> Snapshot:
    return Snapshot(roots, Boundary(set(), set()), effort, lambda name, _: name + CONTENTS in changed)


class CacheFinder:
    """A cache is what a batch's first fetch changes and its second does not, if both draw and give the same."""

    def __init__(self, caches: set[str]) -> None:
        self._caches, self._batches = caches, 0

    def is_due(self) -> bool:
        self._batches += 1
        return self._batches in _WATCHED

    def watch(self, roots: Mapping[str, object], fetch: Callable[[], tuple[T, object]]) -> T:
        """`fetch` returns the batch, and a value that tells how much was drawn for it."""
        before = signature_of(roots, _IN_PROCESS)
        first = fetch()
        between = signature_of(roots, _IN_PROCESS)
        changed = _differing(before, between)
        outermost = [path.removesuffix(CONTENTS) for path in changed if path in before or not path.endswith(CONTENTS)]
        is_plain = all(type(between.get(path)) is tuple for path in changed)  # numbers alone are no cache
        if is_plain or self._caches.issuperset(outermost):
            return first[0]
        snapshot = _snapshot(roots, _IN_PROCESS, changed)
        is_same = fingerprints.of(fetch()).result() == fingerprints.of(first).result()
        again = _differing(between, signature_of(roots, _IN_PROCESS))
        snapshot.undo_changes()
        if is_same:
            self._caches.update(path for path in outermost if not any(_is_below(one, path) for one in again))
        return first[0]


def _is_below(path: str, above: str) -> bool:
    return path == above or path.startswith((f"{above}.", f"{above}["))


class WorkerState:
    """Notices state that changes inside a loader worker, and that batches depend on. Make it before the first batch."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._signature = signature_of(roots, _IN_WORKER)
        self._batches = 0
        self._first: tuple[str, Callable[[], object]] | None = None

    def check(self, batch: object, fetch_again: Callable[[], object]) -> tuple[str, ...]:
        """The paths of what has changed, if it matters. It looks after the batches 1, 4, 16, 64 and so on."""
        self._batches += 1
        if self._first is None:
            self._first = fingerprints.of(batch).result(), fetch_again
        if self._batches & (self._batches - 1) or self._batches.bit_length() % 2 == 0:
            return ()
        before, self._signature = self._signature, signature_of(self._roots, _IN_WORKER)
        changed = _differing(before, self._signature)
        if not changed:
            return ()
        expected, fetch_first = self._first
        snapshot = _snapshot(self._roots, _IN_WORKER, changed)
        same = fingerprints.of(fetch_first()).result() == expected
        snapshot.undo_changes()
        return () if same else tuple(path.removesuffix(CONTENTS)[1:] for path in changed)
