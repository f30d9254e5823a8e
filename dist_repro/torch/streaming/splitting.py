"""Cuts each sort of iterable dataset into logical shards, each an independent copy for one epoch."""

from __future__ import annotations

import copy
import functools
import itertools
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker as stock_worker

from dist_repro.errors import ReproError
from dist_repro.frameworks import is_instance
from dist_repro.rng import keys, owned
from dist_repro.torch import datasets
from dist_repro.trace import marks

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


@contextmanager
def posing_as(info: _AsWorker | None) -> Iterator[None]:
    before, stock_worker._worker_info = stock_worker._worker_info, info  # type: ignore[assignment]
    try:
        yield
    finally:
        stock_worker._worker_info = before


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
        generators = owned.find(dataset=dataset)
        with owned.preserved(generators), posing_as(info):
            owned.rekey(generators, bytes(32))
            yield from itertools.islice(dataset, count)

    def _examine(self) -> str:
        self.presharded = datasets.knows_ranks(self._dataset)
        trial = _clone(self._dataset)
        info, start = _AsWorker(trial, 0, 1, 0), _integers(trial)
        seen = [(marks.mark(item).result(), _integers(trial)) for item in self._look(trial, info, 2)]
        self.limit = None if info.asked else 1
        # A copy forgets what __iter__ counts, so such counters are moved on by hand.
        once = [n for n in start if seen and all(integers.get(n) == start[n] + 1 for _, integers in seen)]
        again = [_integers(trial) for _ in self._look(trial, info, 1)] if once else []
        self._counters = [
            n for n in start if n in _EPOCH_NAMES or (n in once and again and again[0][n] == start[n] + 2)
        ]
        return datasets.digest([mark for mark, _ in seen])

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


def _steps(iterable: Any) -> Iterator[Any]:
    yield iterable
    for inner in filter(None, [getattr(iterable, "ex_iterable", None), *getattr(iterable, "ex_iterables", ())]):
        yield from _steps(inner)


class _HuggingFace(Splitter):
    def _examine(self) -> str:
        dataset = self._dataset
        if getattr(dataset, "_distributed", None) is not None:
            raise ReproError("This stream has been through split_dataset_by_node. Drop that: the loader splits it.")
        # Cut into shards, skip(n) and take(n) would mean other items.
        counted = any(type(step).__name__.startswith(("Skip", "Take")) for step in _steps(dataset._ex_iterable))
        self.limit = 1 if counted else dataset.num_shards
        first = self.shard(0, 0, self.limit or 1, b"")[0]
        return datasets.digest([self.limit, *(marks.mark(item).result() for item in self._look(first, None, 2))])

    def shard(self, epoch: int, index: int, count: int, stream: bytes) -> tuple[Any, None]:
        dataset = self._dataset.shard(count, index, contiguous=False) if count > 1 else copy.deepcopy(self._dataset)
        dataset.set_epoch(epoch)
        return dataset, None


def _every_nth(index: int, count: int, source: Any) -> Iterator[Any]:
    return itertools.islice(source, index, None, count)


class _WebDataset(Splitter):
    """Its own splitting stages are replaced, and so are its shuffles' seeds, which come from the clock."""

    def _examine(self) -> str:
        source = self._dataset.pipeline[0]
        self._resampled = type(source).__name__ == "ResampledShards"
        urls = getattr(source, "urls", None)
        self.limit = len(urls) if urls else 1
        return datasets.digest([str(url).rpartition("/")[2] for url in urls or ()])

    def shard(self, epoch: int, index: int, count: int, stream: bytes) -> tuple[Any, None]:
        wds = sys.modules["webdataset"]
        splitters = (wds.split_by_node, wds.split_by_worker, wds.single_node_only)
        stages = self._dataset.pipeline
        cut = next((place for place, stage in enumerate(stages) if stage in splitters), 1)
        pipeline: list[Any] = []
        for place, stage in enumerate(stages):
            # Up to the cut all shards must see one order.
            own = place >= cut or self._resampled
            if place == cut and not self._resampled:
                pipeline.append(functools.partial(_every_nth, index, count))
            if stage not in splitters:
                pipeline.append(self._seeded(stage, keys.integer(keys.key(stream, place, index if own else -1), 63)))
        dataset = copy.copy(self._dataset)
        dataset.pipeline = pipeline
        return dataset, None

    @staticmethod
    def _seeded(stage: Any, seed: int) -> Any:
        kind = type(stage).__name__
        if getattr(getattr(stage, "f", None), "__name__", "") == "_shuffle":
            options = {**stage.kw, "seed": None, "rng": random.Random(seed)}
            return functools.partial(_call_filter, stage.f, stage.args, options)
        if kind not in ("detshuffle", "ResampledShards", "SimpleShardList"):
            return stage
        stage = copy.copy(stage)
        if stage.seed is not None:
            stage.seed = seed
        if kind == "ResampledShards":
            stage.deterministic, stage.worker_seed = True, int
        return stage


def _call_filter(function: Any, args: Any, options: Any, source: Any) -> Any:
    return function(source, *args, **options)


def splitter_for(dataset: Any) -> Splitter:
    for module, name, splitter in (
        ("datasets", "IterableDataset", _HuggingFace),
        ("webdataset", "DataPipeline", _WebDataset),
    ):
        if is_instance(dataset, module, name):
            return splitter(dataset)
    return Splitter(dataset)
