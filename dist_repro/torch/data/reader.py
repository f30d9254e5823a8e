"""What both readers build on: a loader's options, and the stock loader that runs their workers."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator, Mapping
from typing import Any, Callable, NamedTuple, cast

import torch
from torch.utils import data

from dist_repro.data.reader import Layout, Reader
from dist_repro.data.sharding import Sharding
from dist_repro.process import signals
from dist_repro.rng import derivations, keys
from dist_repro.torch import private

#: The stock loader's arguments that decide how batches travel, and not what is in them.
TRANSPORT = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)

Collate = Callable[[Any], object]
WorkerInit = Callable[[int], None]


class Options(NamedTuple):
    """A reader gets these in place of the loader, because a reference cycle would keep the workers alive."""

    dataset: Any
    batch_size: int | None
    drop_last: bool
    pad: bool
    collate_fn: Collate
    worker_init_fn: WorkerInit | None
    #: The values of `TRANSPORT`.
    transport: dict[str, Any]

    @property
    def num_workers(self) -> int:
        return int(self.transport["num_workers"])


class TorchReader(Reader):
    def __init__(self, name: str, sharding: Sharding, options: Options, *, shuffled: bool, presharded: bool) -> None:
        super().__init__(name, sharding, shuffled=shuffled)
        #: The loader renews them at each use, since users may change some between passes.
        self.options = options
        self.presharded = presharded

    @property
    def shares(self) -> int:
        """Into how many shares this reader divides what it reads."""
        return 1 if self.presharded else self.sharding.world_size

    def user_objects(self) -> Mapping[str, object]:
        return {".dataset": self.options.dataset, ".collate_fn": self.options.collate_fn}

    def common_layout(self, *, shuffle: bool = False, sampler: object = None) -> Layout:
        return {
            "name": self.name,
            "shuffle": shuffle,
            "sampler": None if sampler is None else type(sampler).__name__,
            "batch_size": self.options.batch_size,
            "drop_last": self.options.drop_last,
            "pad": self.options.pad,
            "world_size": self.sharding.world_size,
        }

    def inner_loader(self, worker: Worker, **changes: object) -> data.DataLoader[object]:
        """A stock loader that runs the workers. It has a generator of its own, to keep it off the global one."""
        seed = keys.integer(derivations.worker_base_seeds(self.seed, self.name, self.sharding.rank), 63)
        return data.DataLoader(
            worker,
            batch_size=None,
            sampler=_Requests(),
            collate_fn=_unchanged,
            worker_init_fn=_start_worker,
            generator=torch.Generator().manual_seed(seed),
            **{**self.options.transport, **changes},
        )


class one_thread:
    """As in a worker: sums change with the thread count. It is a class because every batch pays for entering it."""

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        if self._threads != 1:
            torch.set_num_threads(1)

    def __exit__(self, *exception: object) -> None:
        if self._threads != 1:
            torch.set_num_threads(self._threads)


class Worker(data.Dataset[object]):
    """What a stock loader's workers run for us, in the place of the user's dataset.

    Where each worker has a stock loader to itself, `first_id` gives it the number that `worker_init_fn` expects.
    """

    def __init__(self, dataset: Any, worker_init_fn: WorkerInit | None, first_id: int = 0) -> None:
        self._dataset = dataset
        self._worker_init_fn, self._first_id = worker_init_fn, first_id
        self._in_worker = False

    def start(self, info: object, worker_id: int) -> None:
        """Called once in each worker process."""
        self._in_worker = True
        object.__setattr__(info, "dataset", self._dataset)  # users' code expects its own dataset there
        if self._worker_init_fn is not None:
            self._worker_init_fn(self._first_id + worker_id)


def _start_worker(worker_id: int) -> None:
    signals.shield_worker()
    info = data.get_worker_info()
    assert info is not None and isinstance(info.dataset, Worker)
    info.dataset.start(info, worker_id)


class _Requests:
    """The sampler of the stock loader. It is refilled for each pass."""

    def __init__(self) -> None:
        self.next_pass: Callable[[], Iterator[object]] = lambda: iter(())

    def __iter__(self) -> Iterator[object]:
        return self.next_pass()


def _unchanged(batch: object) -> object:
    return batch


def start_pass(inner: data.DataLoader[object], requests: Callable[[], Iterator[object]]) -> Iterator[Any]:
    """Have an inner loader index its `Worker` with each request, and return the results in that order."""
    cast(_Requests, inner.sampler).next_pass = requests
    if not inner.num_workers:
        # Without workers or pinning, the stock loader would only add its own cost to each batch.
        return iter(inner) if inner.pin_memory else (inner.dataset[request] for request in inner.sampler)
    with signals.starting_workers((inner.multiprocessing_context or multiprocessing).get_start_method()):
        fetched = iter(inner)
    private.end_workers_with_sigkill(fetched)  # they ignore SIGTERM
    return fetched
