"""Notices state that changes inside a loader worker, and that batches depend on.

Caches, timers and open files change there too, and do no harm. So when something has changed, the worker fetches
its first batch again, and compares.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

from dist_repro.state import attributes
from dist_repro.trace import fingerprints


class WorkerState:
    """Make it before the worker's first batch."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._signature = attributes.signature_of(roots, quick=True)
        self._batches = 0
        self._first: tuple[str, Callable[[], Any]] | None = None

    def check(self, batch: Any, fetch_again: Callable[[], Any]) -> tuple[str, ...]:
        """The paths of what has changed, if it matters. It looks after the batches 1, 4, 16, 64 and so on."""
        self._batches += 1
        if self._first is None:
            self._first = fingerprints.of(batch).result(), fetch_again
        if self._batches & (self._batches - 1) or self._batches.bit_length() % 2 == 0:
            return ()
        before, self._signature = self._signature, attributes.signature_of(self._roots, quick=True)
        changed = tuple(path for path, signature in self._signature.items() if signature != before.get(path))
        if not changed:
            return ()
        expected, fetch_first = self._first
        snapshot = attributes.snapshot_of(self._roots)
        same = fingerprints.of(fetch_first()).result() == expected
        snapshot.undo_changes()  # the extra fetch must not change the batches that follow
        return () if same else changed
