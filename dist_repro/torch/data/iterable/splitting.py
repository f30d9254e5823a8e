"""Cuts an iterable dataset into logical shards, each an independent copy for one epoch."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from dist_repro.errors import ReproError
from dist_repro.rng import dataset_generators, keys
from dist_repro.torch import private
from dist_repro.torch.data import samplers
from dist_repro.trace import fingerprints

#: Without `shards=`, a dataset of many files gets this many for each rank. Each has its own shuffle buffer.
_SHARDS_PER_RANK = 8
#: Arrays from this size on are shared between copies.
_LARGE = 1 << 26
_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch", "epoch_count")


class _AsWorker:
    """What `get_worker_info()` returns to a shard, which is how a dataset learns to split itself."""

    def __init__(self, dataset: Any, index: int, count: int, seed: int) -> None:
        self.dataset, self.num_workers, self.seed = dataset, count, seed
        self._index = index
        self.asked = False

    @property
    def id(self) -> int:
        self.asked = True
        return self._index


def _large_arrays(value: Any, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        if isinstance(value, np.memmap) or value.nbytes >= _LARGE:
            yield value
    elif depth:
        inner = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", {})
        for item in itertools.islice(inner.values() if isinstance(inner, dict) else inner, 4096):
            yield from _large_arrays(item, depth - 1)


def _clone(dataset: Any) -> Any:
    try:
        return copy.deepcopy(dataset, {id(array): array for array in _large_arrays(dataset)})
    except (TypeError, RuntimeError) as error:
        raise ReproError(
            f"{type(dataset).__name__} cannot be copied ({error}), and each epoch and shard reads a copy. Open files "
            "and connections in __iter__, not in __init__."
        ) from error


def _integers(dataset: Any) -> dict[str, int]:
    return {name: value for name, value in getattr(dataset, "__dict__", {}).items() if type(value) is int}


class Splitter:
    """For a plain `IterableDataset`. It can be split if it asks `get_worker_info()` which worker it is."""

    #: The most shards that it can have, if that is known.
    limit: int | None = None
    #: Whether each rank's copy is already that rank's share.
    presharded = False

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._counters: list[str] = []
        #: Stands for the data: the same on all ranks, and at a resume.
        self.digest = self._examine()

    def _look(self, dataset: Any, info: _AsWorker | None, count: int) -> Iterator[Any]:
        """The first items, read without a trace in any generator."""
        generators = dataset_generators.find(dataset=dataset)
        with dataset_generators.preserved(generators), private.as_worker(info):
            dataset_generators.rekey(generators, bytes(32))
            yield from itertools.islice(dataset, count)

    def _examine(self) -> str:
        self.presharded = samplers.knows_ranks(self._dataset)
        trial = _clone(self._dataset)
        info, start = _AsWorker(trial, 0, 1, 0), _integers(trial)
        seen = [(fingerprints.of(item).result(), _integers(trial)) for item in self._look(trial, info, 2)]
        self.limit = None if info.asked else 1
        # A copy forgets what __iter__ counts, so such counters are moved on by hand.
        once = [n for n in start if seen and all(integers.get(n) == start[n] + 1 for _, integers in seen)]
        again = [_integers(trial) for _ in self._look(trial, info, 1)] if once else []
        self._counters = [
            n for n in start if n in _EPOCH_NAMES or (n in once and again and again[0][n] == start[n] + 2)
        ]
        return samplers.digest([fingerprint for fingerprint, _ in seen])

    def default_count(self, ranks: int) -> int | None:
        """None if there is nothing to go by but the number of workers."""
        return self.limit and (min(self.limit // ranks, _SHARDS_PER_RANK) * ranks or self.limit)

    def shard(self, epoch: int, index: int, count: int, stream: bytes) -> tuple[Any, _AsWorker | None]:
        dataset = _clone(self._dataset)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        else:
            vars(dataset).update({name: vars(dataset)[name] + epoch for name in self._counters})
        seed = keys.integer(stream, 62) + index  # as in torch, where seed - id is common to all workers
        return dataset, None if self.limit == 1 else _AsWorker(dataset, index, count, seed)
