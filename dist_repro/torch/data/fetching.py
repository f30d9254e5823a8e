"""Fetches and collates one batch of a map-style dataset under its own stream, in whichever process is asked."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from dist_repro.errors import as_integer
from dist_repro.rng import dataset_generators, global_generators
from dist_repro.rng.dataset_generators import HeldGenerator
from dist_repro.torch.data.reader import Collate, Worker, WorkerInit, one_thread
from dist_repro.torch.data.side_effects import CacheFinder, WorkerState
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
        self._worker_state: WorkerState | None = None
        #: For a loader in `state` that has no workers.
        self.cache_finder: CacheFinder | None = None

    def _roots(self) -> dict[str, object]:
        return {".dataset": self._dataset, ".collate_fn": self._collate_fn}

    def __getitem__(self, request: Request) -> Result:
        if self._in_worker and self._worker_state is None:
            self._worker_state = WorkerState(self._roots())
        if self.cache_finder is not None and self.cache_finder.is_due():
            batch = self.cache_finder.watch(self._roots(), functools.partial(self._with_draws, request))
        else:
            batch = self._batch(request)
        fingerprint = fingerprints.of(batch) if request.traced else None
        if self._worker_state is None:
            return Result(batch, fingerprint)
        return Result(batch, fingerprint, self._worker_state.check(batch, functools.partial(self._batch, request)))

    def _with_draws(self, request: Request) -> tuple[object, object]:
        """The batch, and where the generators stand after it."""
        draws: list[object] = []
        return self._batch(request, draws), draws[-1]

    def _batch(self, request: Request, draws: list[object] | None = None) -> object:
        if self._router is not None:
            return self._fetch(request, self._router, draws)
        first = _Router(self._dataset, self._collate_fn)
        batch = self._fetch(request, first, draws)
        # A generator that the dataset makes on first use was not keyed for that batch, so fetch it again.
        self._router = _Router(self._dataset, self._collate_fn)
        if self._router.paths() != first.paths():
            batch = self._fetch(request, self._router, draws)
        return batch

    def _fetch(self, request: Request, router: _Router, draws: list[object] | None) -> object:
        generators = router.generators_for(request.indices)
        with one_thread(), nullcontext() if self._in_worker else dataset_generators.preserved(generators):
            dataset_generators.rekey(generators, request.stream)
            batch = self._read(request.indices)
            if draws is not None:
                own = [kind.get(generator) for _, kind, generator in generators]
                draws.append(fingerprints.of([global_generators.host_positions(), own]).result())
            return batch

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
