"""A loader's settings, as its reader sees them."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch.utils import data

from dist_repro.data.reader import Reader
from dist_repro.data.sharding import Sharding
from dist_repro.rng import derivations, keys
from dist_repro.torch.data import fetching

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


class Options(NamedTuple):
    """A reader gets these in place of the loader, because a reference cycle would keep the workers alive."""

    dataset: Any
    batch_size: int | None
    drop_last: bool
    pad: bool
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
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

    def user_objects(self) -> dict[str, Any]:
        return {".dataset": self.options.dataset, ".collate_fn": self.options.collate_fn}

    def common_layout(self, *, shuffle: bool = False, sampler: Any = None) -> dict[str, Any]:
        return {
            "name": self.name,
            "shuffle": shuffle,
            "sampler": None if sampler is None else type(sampler).__name__,
            "batch_size": self.options.batch_size,
            "drop_last": self.options.drop_last,
            "pad": self.options.pad,
            "world_size": self.sharding.world_size,
        }

    def inner_loader(self, worker: fetching.Worker, **changes: Any) -> data.DataLoader[Any]:
        """A stock loader that runs the workers. It has a generator of its own, to keep it off the global one."""
        seed = keys.integer(derivations.worker_base_seeds(self.seed, self.name, self.sharding.rank), 63)
        return data.DataLoader(
            worker,
            batch_size=None,
            sampler=fetching.Requests(),
            collate_fn=fetching.unchanged,
            worker_init_fn=fetching.start_worker,
            generator=torch.Generator().manual_seed(seed),
            **{**self.options.transport, **changes},
        )
