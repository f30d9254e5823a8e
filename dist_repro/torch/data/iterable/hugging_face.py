"""Cuts an iterable dataset of Hugging Face `datasets` into logical shards."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from dist_repro.errors import ReproError
from dist_repro.torch import private
from dist_repro.torch.data import samplers
from dist_repro.torch.data.iterable.splitting import Splitter
from dist_repro.trace import fingerprints


def _steps(iterable: Any) -> Iterator[Any]:
    yield iterable
    for inner in filter(None, [getattr(iterable, "ex_iterable", None), *getattr(iterable, "ex_iterables", ())]):
        yield from _steps(inner)


class HuggingFaceSplitter(Splitter):
    def _examine(self) -> str:
        dataset = self._dataset
        if not hasattr(dataset, "num_shards"):
            raise ReproError("This release of Hugging Face `datasets` cannot shard a stream. Install 3.1 or later.")
        if private.is_split_by_node(dataset):
            raise ReproError("This dataset has been through split_dataset_by_node. Drop that: the loader splits it.")
        # Cut into shards, skip(n) and take(n) would mean other items.
        counted = any(type(step).__name__.startswith(("Skip", "Take")) for step in _steps(private.last_stage(dataset)))
        self.limit = 1 if counted else dataset.num_shards
        first = self.shard(0, 0, self.limit or 1, b"")[0]
        return samplers.digest([self.limit, *(fingerprints.of(item).result() for item in self._look(first, None, 2))])

    def shard(self, epoch: int, index: int, count: int, stream: bytes) -> tuple[Any, None]:
        dataset = self._dataset.shard(count, index, contiguous=False) if count > 1 else copy.deepcopy(self._dataset)
        dataset.set_epoch(epoch)
        return dataset, None
