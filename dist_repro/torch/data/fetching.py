"""Fetches and collates one batch of a map-style dataset under its own stream, in whichever process is asked."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Callable, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from dist_repro.errors import as_integer
from dist_repro.rng import dataset_generators
from dist_repro.rng.dataset_generators import HeldGenerator
from dist_repro.state import attributes
from dist_repro.torch.data.reader import Collate, Worker, WorkerInit, one_thread
from dist_repro.trace import fingerprints

#: So few generators are all keyed for every batch.
_FEW = 8


class Request(NamedTuple):
    """All that a worker needs to fetch one batch, so that workers may outlive an epoch."""

    stream: bytes
    indices: list[object]
    traced: bool


class Result(NamedTuple):
    batch: object
    fingerprint: fingerprints.Fingerprint | None
    #: The paths of attributes that have changed in the worker, once that has been seen to change a batch.
    changed: tuple[str, ...] = ()


class Fetcher(Worker):
    def __init__(
        self, dataset: object, collate_fn: Collate, worker_init_fn: WorkerInit | None, *, batched: bool
    ) -> None:
        super().__init__(dataset, worker_init_fn)
        self._collate_fn = collate_fn
        self._batched = batched
        self._router: _Router | None = None
        self._worker_state: _WorkerState | None = None

    def __getitem__(self, request: Request) -> Result:
        if self._in_worker and self._worker_state is None:
            self._worker_state = _WorkerState({"dataset": self._dataset, "collate_fn": self._collate_fn})
        batch = self._batch(request)
        fingerprint = fingerprints.of(batch) if request.traced else None
        if self._worker_state is None:
            return Result(batch, fingerprint)
        return Result(batch, fingerprint, self._worker_state.check(batch, functools.partial(self._batch, request)))

    def _batch(self, request: Request) -> object:
        if self._router is not None:
            return self._fetch(request, self._router)
        first = _Router(self._dataset, self._collate_fn)
        batch = self._fetch(request, first)
        # A generator that the dataset makes on first use was not keyed for that batch, so fetch it again.
        self._router = _Router(self._dataset, self._collate_fn)
        if self._router.paths() != first.paths():
            batch = self._fetch(request, self._router)
        return batch

    def _fetch(self, request: Request, router: _Router) -> object:
        generators = router.generators_for(request.indices)
        with one_thread(), nullcontext() if self._in_worker else dataset_generators.preserved(generators):
            dataset_generators.rekey(generators, request.stream)
            return self._read(request.indices)

    def _read(self, indices: list[object]) -> object:
        dataset = self._dataset
        if not self._batched:
            return self._collate_fn(dataset[indices[0]])
        if getattr(dataset, "__getitems__", None):
            return self._collate_fn(dataset.__getitems__(indices))
        return self._collate_fn([dataset[index] for index in indices])


def _only_routes(dataset: object, stock: type) -> bool:
    """Whether it fetches as the stock class does, which draws nothing and touches one part."""
    cls = type(dataset)
    methods = ("__getitem__", "__getitems__")
    return issubclass(cls, stock) and all(getattr(cls, name, None) is getattr(stock, name, None) for name in methods)


def _part_for(dataset: Any, index: object) -> object:
    number = as_integer(index)
    if number is not None and _only_routes(dataset, Subset):
        return _part_for(dataset.dataset, dataset.indices[number])
    if number is not None and 0 <= number < (len(dataset) if _only_routes(dataset, ConcatDataset) else 0):
        part = bisect.bisect_right(dataset.cumulative_sizes, number)
        return _part_for(dataset.datasets[part], number - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset


class _Router:
    """Finds which of a dataset's generators one batch can draw from, so that thousands of parts cost no more than one.

    A generator has the same path, and so the same key, whether or not the others are keyed.
    """

    def __init__(self, dataset: object, collate_fn: Collate) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._all = dataset_generators.find(dataset=dataset, collate_fn=collate_fn)
        self._by_id = {id(held.generator): held for held in self._all}
        #: By the id of a part, or of the collator, the generators that it reaches.
        self._reached: dict[int, list[HeldGenerator]] = {}

    def paths(self) -> list[str]:
        return [held.path for held in self._all]

    def generators_for(self, indices: Sequence[object]) -> list[HeldGenerator]:
        if len(self._all) <= _FEW:
            return self._all
        parts = [_part_for(self._dataset, index) for index in indices]
        if any(part is self._dataset for part in parts):
            return self._all
        return list({held.path: held for part in (*parts, self._collate_fn) for held in self._of(part)}.values())

    def _of(self, part: object) -> list[HeldGenerator]:
        if id(part) not in self._reached:
            found = (self._by_id.get(id(held.generator)) for held in dataset_generators.find(part=part))
            self._reached[id(part)] = list(filter(None, found))
        return self._reached[id(part)]


class _WorkerState:
    """Notices state that changes inside a loader worker, and that batches depend on. Make it before the first batch.

    Caches, timers and open files change there too, and do no harm. So when something has changed, the worker fetches
    its first batch again, and compares.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._signature = attributes.signature_of(roots, quick=True)
        self._batches = 0
        self._first: tuple[str, Callable[[], object]] | None = None

    def check(self, batch: object, fetch_again: Callable[[], object]) -> tuple[str, ...]:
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
