"""A tf.data iterator in TensorFlow's own checkpoint format, which it writes only into files."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

import tensorflow as tf
import xxhash

from dist_repro.errors import ReproError
from dist_repro.process.steps import Observer, Step
from dist_repro.state.entries import Entry
from dist_repro.tensorflow import private_data
from dist_repro.tensorflow.data.overlap import Reading
from dist_repro.trace import fingerprints

PASS_THE_DATASET = "Put the dataset itself into `state`, and loop over that."
#: The checkpoint names each stage by the path to it from the last one.
_STAGE = re.compile(rb"Iterator::[\w:\[\]]+(?=@@)")


def _files(folder: str) -> list[Path]:
    return [Path(folder, "it.index"), Path(folder, "it.data-00000-of-00001")]


def save(iterator: tf.data.Iterator) -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tf.train.Checkpoint(iterator=iterator).write(f"{folder}/it")
        return [path.read_bytes() for path in _files(folder)]


def restore(iterator: tf.data.Iterator, contents: list[bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path, data in zip(_files(folder), contents):
            path.write_bytes(data)
        tf.train.Checkpoint(iterator=iterator).read(f"{folder}/it").assert_consumed()


class IteratorEntry(Entry, Observer):
    """Its pipeline is out of reach, except for what its checkpoint shows."""

    kind = "tf.data.Iterator"
    stable = comparable = False  # it prefetches
    _looked = False

    def __init__(self, target: tf.data.Iterator) -> None:
        super().__init__(target)
        self._first = private_data.next_element(target)

    def after_step(self, step: Step) -> None:
        """A stage shows only from its first element to its last, so the saves alone might miss it."""
        if not self._looked:
            self._looked = True
            self._check_repeat(b"".join(private_data.iterator_records(self.target)))

    def state(self) -> list[bytes]:
        try:
            contents = save(self.target)
        except tf.errors.OpError as error:
            raise ReproError(
                f"A tf.data iterator in `state` cannot be saved ({error.message.splitlines()[0]:.300}). "
                + PASS_THE_DATASET
            ) from error
        self._check_repeat(contents[1])
        return contents

    def load(self, state: list[bytes], notes: object, *, exact: bool) -> None:
        restore(self.target, state)

    def _check_repeat(self, data: bytes) -> None:
        if any(re.search(rb"Repeat\[\d+\].*::Shuffle", stage) for stage in _STAGE.findall(data)):
            raise ReproError(
                "A tf.data iterator in `state` has other stages between its shuffle() and its repeat(). Near an "
                "epoch's end TensorFlow's checkpoint then loses the shuffle's epoch, and a resume reads other data. "
                + PASS_THE_DATASET
            )

    def reading(self, ranks: int) -> Reading:
        """Only a shuffle's state holds samples or seeds.

        TensorFlow reads ahead on a thread, so ranks that read alike may stand at different states. Their first
        elements are equal all the same. The state serves where a `tf.function` reads the iterator.
        """
        data = b"".join(sorted(private_data.iterator_records(self.target)))
        stages = b" ".join(_STAGE.findall(data))
        if b"::Shuffle" not in stages or b"::Shard" in stages:
            return Reading()
        batch = fingerprints.of(self._first.pop()).result() if self._first else None
        return Reading(xxhash.xxh3_64_hexdigest(data), batch)
