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
from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.rng import dataset_generators, derivations, keys
from dist_repro.rng.permutation import Permutation
from dist_repro.tensorflow.data.feed import UNKNOWN, Feed
from dist_repro.tensorflow.data.overlap import Reading
from dist_repro.trace import fingerprints


class PyDatasetLoader(ResumableLoader):
    def __init__(self, dataset: tf.keras.utils.Sequence) -> None:
        self._reader = PyDatasetReader(dataset)

    def _current_reader(self) -> PyDatasetReader:
        return self._reader


class PyDatasetReader(Feed):
    draws_here = True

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
        return current_pass, self._batches(current_pass.start, current_pass.length)

    def _keyed(self, stream: bytes, call: Callable[[], object], held: list[Any] | None = None) -> object:
        held = dataset_generators.find(dataset=self._dataset) if held is None else held
        with dataset_generators.preserved(held):
            dataset_generators.rekey(held, stream)
            return call()

    def _batches(self, start: Position, length: int) -> reader.Batches:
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

    def _sample(self, index: int) -> object:
        return self._keyed(keys.key("sample"), lambda: self._dataset[index])

    def reading(self, ranks: int) -> Reading:
        """Fetched again under one stream, so that augmentation hides nothing."""
        if self._latest is None or self.shuffles_batches:
            return Reading()
        return Reading(batch=fingerprints.of(self._sample(self._latest)).result())

    def as_tensors(self, batch: object) -> object:
        if isinstance(batch, dict):
            return {name: self.as_tensors(item) for name, item in batch.items()}
        if isinstance(batch, (list, tuple)) and not all(map(np.isscalar, batch)):
            return tuple(self.as_tensors(item) for item in batch if item is not None)
        return batch if tf.is_tensor(batch) else tf.convert_to_tensor(batch)

    @functools.cached_property
    def _samples(self) -> list[object]:
        if not self.length():
            raise ReproError(f"state[{self.name!r}] has no batches. Check its __len__.")
        last = 1 if self.endless else self.length() - 1
        return [self.as_tensors(self._sample(index)) for index in sorted({0, min(1, last), last})]

    def spec(self) -> object:
        """As in Keras, a size is taken to be fixed if it is the same in the batches that were looked at."""

        def common(*tensors: tf.Tensor) -> tf.TensorSpec:
            sizes = [set(along) for along in zip(*(tensor.shape for tensor in tensors))]
            shape = [along.pop() if len(along) == 1 and axis else None for axis, along in enumerate(sizes)]
            return tf.TensorSpec(shape, tensors[0].dtype)

        return tf.nest.map_structure(common, *self._samples)

    def preview(self) -> tf.data.Dataset:
        def relaxed(*_: object) -> object:
            return tf.nest.map_structure(
                lambda tensor, spec: tf.compat.v1.placeholder_with_default(tensor, spec.shape),
                self._samples[0],
                self.spec(),
            )

        self.spec()  # fetches outside the graph
        return tf.data.Dataset.range(1).map(relaxed)
