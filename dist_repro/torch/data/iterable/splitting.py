"""Cuts an iterable dataset into logical shards, each an independent copy for one epoch."""

from __future__ import annotations

import copy
import functools
import itertools
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable

import numpy as np
import torch

from dist_repro.errors import ReproError
from dist_repro.frameworks import is_instance
from dist_repro.rng import dataset_generators, derivations, keys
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

    def __init__(self, dataset: object, index: int, count: int, seed: int) -> None:
        self.dataset, self.num_workers, self.seed = dataset, count, seed
        self._index = index
        self.asked = False

    @property
    def id(self) -> int:
        self.asked = True
        return self._index


def _large_arrays(value: object, depth: int = 3) -> Iterator[object]:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        if isinstance(value, np.memmap) or value.nbytes >= _LARGE:
            yield value
    elif depth:
        inner = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", {})
        for item in itertools.islice(inner.values() if isinstance(inner, dict) else inner, 4096):
            yield from _large_arrays(item, depth - 1)


def _clone(dataset: object) -> Any:
    try:
        return copy.deepcopy(dataset, {id(array): array for array in _large_arrays(dataset)})
    except (TypeError, RuntimeError) as error:
        raise ReproError(
            f"{type(dataset).__name__} cannot be copied ({error}), and each epoch and shard reads a copy. Open files "
            "and connections in __iter__, not in __init__."
        ) from error


def _integers(dataset: object) -> dict[str, int]:
    return {name: value for name, value in getattr(dataset, "__dict__", {}).items() if type(value) is int}


class Splitter:
    """For a plain `IterableDataset`. It can be split if it asks `get_worker_info()` which worker it is."""

    #: The most shards that it can have, if that is known.
    limit: int | None = None
    #: Whether each rank's copy is already that rank's share.
    presharded = False

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._counters: list[str] = []
        #: Stands for the data: the same on all ranks, and at a resume.
        self.digest = self._examine()

    def _look(self, dataset: Iterable[object], info: _AsWorker | None, count: int) -> Iterator[object]:
        """The first items, read without a trace in any generator."""
        generators = dataset_generators.find(dataset=dataset)
        with dataset_generators.preserved(generators), private.as_worker(info):
            dataset_generators.rekey(generators, bytes(32))
            yield from itertools.islice(dataset, count)

    def _examine(self) -> str:
        self.presharded = samplers.knows_ranks(self.dataset)
        trial = _clone(self.dataset)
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

    def shard(self, epoch: int, index: int, count: int, stream: bytes) -> tuple[Iterable[object], _AsWorker | None]:
        dataset = _clone(self.dataset)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        else:
            vars(dataset).update({name: vars(dataset)[name] + epoch for name in self._counters})
        seed = keys.integer(stream, 62) + index  # as in torch, where seed - id is common to all workers
        return dataset, None if self.limit == 1 else _AsWorker(dataset, index, count, seed)


def _steps(iterable: object) -> Iterator[object]:
    yield iterable
    for inner in filter(None, [getattr(iterable, "ex_iterable", None), *getattr(iterable, "ex_iterables", ())]):
        yield from _steps(inner)


class _HuggingFaceSplitter(Splitter):
    """For an iterable dataset of Hugging Face `datasets`, which can shard itself by its files."""

    def _examine(self) -> str:
        dataset = self.dataset
        if not hasattr(dataset, "num_shards"):
            raise ReproError("This release of Hugging Face `datasets` cannot shard a stream. Install 3.1 or later.")
        if private.is_split_by_node(dataset):
            raise ReproError("This dataset has been through split_dataset_by_node. Drop that: the loader splits it.")
        # Cut into shards, skip(n) and take(n) would mean other items.
        counted = any(type(step).__name__.startswith(("Skip", "Take")) for step in _steps(private.last_stage(dataset)))
        self.limit = 1 if counted else dataset.num_shards
        first = self.shard(0, 0, self.limit or 1, b"")[0]
        return samplers.digest([self.limit, *(fingerprints.of(item).result() for item in self._look(first, None, 2))])

    def shard(self, epoch: int, index: int, count: int, stream: bytes) -> tuple[Iterable[object], None]:
        dataset = self.dataset.shard(count, index, contiguous=False) if count > 1 else copy.deepcopy(self.dataset)
        dataset.set_epoch(epoch)
        return dataset, None


def _every_nth(index: int, count: int, source: Iterable[object]) -> Iterator[object]:
    return itertools.islice(source, index, None, count)


class _WebDatasetSplitter(Splitter):
    """For a WebDataset pipeline. Its splitting stages are replaced, and so are its shuffles' seeds from the clock."""

    def _examine(self) -> str:
        source = self.dataset.pipeline[0]
        self._resampled = type(source).__name__ == "ResampledShards"
        urls = getattr(source, "urls", None)
        self.limit = len(urls) if urls else 1
        return samplers.digest([str(url).rpartition("/")[2] for url in urls or ()])

    def shard(self, epoch: int, index: int, count: int, stream: bytes) -> tuple[Iterable[object], None]:
        wds = sys.modules["webdataset"]
        splitters = (wds.split_by_node, wds.split_by_worker, wds.single_node_only)
        stages = self.dataset.pipeline
        cut = next((place for place, stage in enumerate(stages) if stage in splitters), 1)
        pipeline: list[object] = []
        for place, stage in enumerate(stages):
            # Up to the cut all shards must see one order.
            own = place >= cut or self._resampled
            if place == cut and not self._resampled:
                pipeline.append(functools.partial(_every_nth, index, count))
            if stage not in splitters:
                seed = keys.integer(derivations.pipeline_stage(stream, place, index if own else None), 63)
                pipeline.append(self._seeded(stage, seed))
        dataset = copy.copy(self.dataset)
        dataset.pipeline = pipeline
        return dataset, None

    @staticmethod
    def _seeded(stage: Any, seed: int) -> object:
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


def _call_filter(
    function: Callable[..., object], args: Iterable[object], options: Mapping[str, object], source: object
) -> object:
    return function(source, *args, **options)


def splitter_for(dataset: object) -> Splitter:
    if is_instance(dataset, "datasets", "IterableDataset"):
        return _HuggingFaceSplitter(dataset)
    if is_instance(dataset, "webdataset", "DataPipeline"):
        return _WebDatasetSplitter(dataset)
    return Splitter(dataset)
