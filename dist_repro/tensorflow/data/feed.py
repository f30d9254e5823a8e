"""What `fit` needs of its data, beyond the batches."""

from __future__ import annotations

import abc

import tensorflow as tf

from dist_repro.data.reader import Batch, Reader
from dist_repro.trace import fingerprints

#: The length of a pass whose end has not been seen.
UNKNOWN = 1 << 62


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
