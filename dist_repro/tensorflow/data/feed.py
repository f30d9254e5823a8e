"""What `fit` needs of its data, beyond the batches."""

from __future__ import annotations

import abc
import functools
import itertools
import time
from collections.abc import Iterator

import numpy as np
import rich.console
import rich.markup
import rich.progress
import tensorflow as tf

from dist_repro.data.reader import Batch, Reader
from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.trace import fingerprints

#: The length of a pass whose end has not been seen.
UNKNOWN = 1 << 62
NO_BATCHES = (
    "fit() has no batch to train on. Check the data's size against the batch size, and that it does not run out."
)
#: Seconds of replay after which a progress bar appears.
QUIET = 2.0


class Feed(Reader):
    #: Whether a pass never ends, and whether its batches are divided among a strategy's replicas already.
    endless = distributed = False

    @abc.abstractmethod
    def spec(self) -> object:
        """The types and shapes of every batch."""

    @abc.abstractmethod
    def preview(self) -> tf.data.Dataset:
        """A dataset of one batch, for Keras to build the model from. Reading it moves nothing."""

    def as_tensors(self, batch: object) -> object:
        return batch

    def _fingerprinted(self, batch: object) -> Batch:
        return Batch(batch, {None: fingerprints.of(batch)} if self.passes.traced else {})

    def rename(self, name: str) -> None:
        """A user's own dataset goes by its name in `state`."""
        self.name = self.passes.name = name


class PythonFeed(Feed):
    """Its batches are made by the user's Python code, in the training thread."""

    draws_here = True

    @abc.abstractmethod
    def _look(self) -> list[object]:
        """A few of its batches, as tensors. Looking moves nothing."""

    def as_tensors(self, batch: object) -> object:
        if isinstance(batch, dict):
            return {name: self.as_tensors(item) for name, item in batch.items()}
        if isinstance(batch, (list, tuple)) and not all(map(np.isscalar, batch)):
            return tuple(self.as_tensors(item) for item in batch if item is not None)
        return batch if tf.is_tensor(batch) else tf.convert_to_tensor(batch)

    @functools.cached_property
    def _samples(self) -> list[object]:
        if not (found := self._look()):
            raise ReproError(NO_BATCHES)
        return found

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


def replay(iterator: Iterator[object], count: int, title: str) -> object:
    """Read so many elements, and return the last."""
    last, began = None, time.monotonic()
    bar = rich.progress.Progress(console=rich.console.Console(stderr=True), redirect_stdout=False)
    task = bar.add_task(rich.markup.escape(title), total=count)
    try:
        for last in itertools.islice(iterator, count):  # noqa: B007
            bar.advance(task)
            if not bar.live.is_started and time.monotonic() - began > QUIET and current().rank == 0:
                bar.start()
    finally:
        if bar.live.is_started:
            bar.stop()
    return last
