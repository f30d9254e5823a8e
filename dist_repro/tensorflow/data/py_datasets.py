"""A `keras.utils.PyDataset`, or Keras 2's `Sequence`, in `state`. Each batch is fetched under a stream of its own."""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from dist_repro.data import reader, sharding
from dist_repro.data.passes import Pass
from dist_repro.data.position import Position
from dist_repro.data.reader import ResumableLoader
from dist_repro.job import current
from dist_repro.rng import dataset_generators, derivations, keys
from dist_repro.rng.permutation import Permutation
from dist_repro.state import signatures
from dist_repro.state.heap import OF_DATA, Boundary
from dist_repro.state.snapshots import Snapshot
from dist_repro.tensorflow.data.feed import UNKNOWN, PythonFeed
from dist_repro.tensorflow.data.overlap import Reading
from dist_repro.trace import fingerprints

#: The bytes up to which an array of the dataset's, such as its order, is put back after a look at its batches.
_COPIED = 16 << 20


class PyDatasetLoader(ResumableLoader):
    def __init__(self, dataset: tf.keras.utils.Sequence) -> None:
        self._reader = PyDatasetReader(dataset)

    def _current_reader(self) -> PyDatasetReader:
        return self._reader


class PyDatasetReader(PythonFeed):
    def __init__(self, dataset: tf.keras.utils.Sequence) -> None:
        super().__init__("data", sharding.choose(shard=False), shuffled=False)
        self._dataset = dataset
        self.endless = self.length() == UNKNOWN
        #: Whether its batches come in another order in each epoch, as they do in Keras's `fit`.
        self.shuffles_batches = False
        #: The index of the latest batch.
        self._latest: int | None = None
        self._shows_epoch = not hasattr(dataset, "epoch")
        self._show_epoch()

    def _show_epoch(self) -> None:
        if self._shows_epoch:
            self._dataset.epoch = self.passes.epoch

    def length(self) -> int:
        count = self._dataset.num_batches if hasattr(type(self._dataset), "num_batches") else len(self._dataset)
        return UNKNOWN if count is None else int(count)

    def layout(self) -> dict[str, object]:
        return {"batches": self.length(), "batch_size": None, "world_size": 1}

    def user_objects(self) -> dict[str, object]:
        return {"dataset": self._dataset}

    def read(self, *, reopened: bool = False) -> Generator[object, None, None]:
        try:
            yield from super().read(reopened=reopened)
        finally:
            self._show_epoch()

    def open(self) -> tuple[Pass, reader.Batches]:
        current_pass = self.passes.open(self.length(), "shuffled" if self.shuffles_batches else None)
        return current_pass, self.batches(current_pass.start, current_pass.length)

    def _keyed(self, stream: bytes, call: Callable[[], object], held: list[Any] | None = None) -> object:
        held = dataset_generators.find(dataset=self._dataset) if held is None else held
        with dataset_generators.preserved(held):
            dataset_generators.rekey(held, stream)
            return call()

    def batches(self, start: Position, length: int) -> reader.Batches:
        """The hooks draw alike on all ranks, since a dataset may shuffle all samples there and then take its share."""
        dataset, common = self._dataset, derivations.order(self.seed, self.name, start.epoch)
        own = derivations.batches(self.seed, self.name, start.epoch, current().rank)
        order = None
        if start.order and not self.endless:
            order = Permutation(derivations.py_dataset(own, "order"), length).at(np.arange(length))
        if not start.batches and hasattr(dataset, "on_epoch_begin"):
            self._keyed(derivations.py_dataset(common, "begin"), dataset.on_epoch_begin)
        held = dataset_generators.find(dataset=dataset)
        for position in range(start.batches, length):
            index = position if order is None else int(order[position])
            batch = self._keyed(derivations.batch(own, position), functools.partial(dataset.__getitem__, index), held)
            self._latest = index
            yield self._fingerprinted(batch)
        self._keyed(derivations.py_dataset(common, "end"), dataset.on_epoch_end)

    def _sampled(self, indices: list[int]) -> list[object]:
        """Some batches, all under one stream. What fetching them changes in the dataset, such as a count, is undone."""

        def is_small(_: str, value: object) -> bool:
            return signatures.is_within(value, _COPIED)

        before = Snapshot(self.user_objects(), Boundary(set(), set()), OF_DATA, is_small)
        fetches = (functools.partial(self._dataset.__getitem__, index) for index in indices)
        found = [self.as_tensors(self._keyed(keys.key("sample"), fetch)) for fetch in fetches]
        before.undo_changes()
        return found

    def reading(self, ranks: int) -> Reading:
        """Fetched again under one stream, so that augmentation hides nothing."""
        if self._latest is None or self.shuffles_batches:
            return Reading()
        return Reading(batch=fingerprints.of(self._sampled([self._latest])).result())

    def _look(self) -> list[object]:
        last = 1 if self.endless else self.length() - 1
        return self._sampled(sorted({0, min(1, last), last})) if last >= 0 else []
