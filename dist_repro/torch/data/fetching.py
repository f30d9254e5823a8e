"""Fetches and collates one batch under its own stream, in whichever process is asked."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, Callable, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from dist_repro.process import signals
from dist_repro.rng import dataset_generators
from dist_repro.torch import private
from dist_repro.torch.data.routing import Router
from dist_repro.torch.data.worker_state import WorkerState
from dist_repro.trace import fingerprints


class Request(NamedTuple):
    """All that a worker needs to fetch one batch, so that workers may outlive an epoch."""

    stream: bytes
    indices: list[Any]
    traced: bool


class Result(NamedTuple):
    batch: Any
    fingerprint: fingerprints.Fingerprint | None
    #: The paths of attributes that have changed in the worker, once that has been seen to change a batch.
    changed: tuple[str, ...] = ()


class one_thread:
    """As in a worker: sums change with the thread count. It is a class because every batch pays for entering it."""

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        if self._threads != 1:
            torch.set_num_threads(1)

    def __exit__(self, *exception: object) -> None:
        if self._threads != 1:
            torch.set_num_threads(self._threads)


class Worker(Dataset[Any]):
    """What a stock loader's workers run for us, in the place of the user's dataset."""

    def __init__(self, dataset: Any, worker_init_fn: Callable[[int], None] | None) -> None:
        self._dataset = dataset
        self._worker_init_fn = worker_init_fn
        self._in_worker = False

    def start(self, info: Any, worker_id: int) -> None:
        """Called once in each worker process."""
        self._in_worker = True
        object.__setattr__(info, "dataset", self._dataset)  # users' code expects its own dataset there
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)


class Fetcher(Worker):
    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        worker_init_fn: Callable[[int], None] | None,
        *,
        batched: bool,
    ) -> None:
        super().__init__(dataset, worker_init_fn)
        self._collate_fn = collate_fn
        self._batched = batched
        self._router: Router | None = None
        self._worker_state: WorkerState | None = None

    def __getitem__(self, request: Request) -> Result:
        if self._in_worker and self._worker_state is None:
            self._worker_state = WorkerState({"dataset": self._dataset, "collate_fn": self._collate_fn})
        batch = self._batch(request)
        fingerprint = fingerprints.of(batch) if request.traced else None
        if self._worker_state is None:
            return Result(batch, fingerprint)
        return Result(batch, fingerprint, self._worker_state.check(batch, functools.partial(self._batch, request)))

    def _batch(self, request: Request) -> Any:
        if self._router is not None:
            return self._fetch(request, self._router)
        first = Router(self._dataset, self._collate_fn)
        batch = self._fetch(request, first)
        # A generator that the dataset makes on first use was not keyed for that batch, so fetch it again.
        self._router = Router(self._dataset, self._collate_fn)
        if self._router.paths() != first.paths():
            batch = self._fetch(request, self._router)
        return batch

    def _fetch(self, request: Request, router: Router) -> Any:
        generators = router.generators_for(request.indices)
        with one_thread(), nullcontext() if self._in_worker else dataset_generators.preserved(generators):
            dataset_generators.rekey(generators, request.stream)
            return self._read(request.indices)

    def _read(self, indices: list[Any]) -> Any:
        dataset = self._dataset
        if not self._batched:
            return self._collate_fn(dataset[indices[0]])
        if getattr(dataset, "__getitems__", None):
            return self._collate_fn(dataset.__getitems__(indices))
        return self._collate_fn([dataset[index] for index in indices])


def start_worker(worker_id: int) -> None:
    signals.shield_worker()
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, Worker)
    info.dataset.start(info, worker_id)


def start(inner: DataLoader[Any]) -> Iterator[Any]:
    """Begin a pass of a stock loader whose workers call `start_worker`."""
    if not inner.num_workers:
        # Without workers or pinning, the stock loader would only add its own cost to each batch.
        return iter(inner) if inner.pin_memory else (inner.dataset[request] for request in inner.sampler)
    with signals.starting_workers((inner.multiprocessing_context or multiprocessing).get_start_method()):
        fetched = iter(inner)
    private.end_workers_with_sigkill(fetched)  # they ignore SIGTERM
    return fetched


def unchanged(batch: Any) -> Any:
    return batch


class Requests:
    """The sampler of the stock loader that moves the batches. It is refilled for each pass."""

    def __init__(self) -> None:
        self.next_pass: Callable[[], Iterator[Request]] = lambda: iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.next_pass()
