"""A user's own tf.data.Dataset in `state`, which then keeps its epoch and position as our loaders do."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import tensorflow as tf

from dist_repro.data import reader, sharding
from dist_repro.data.passes import Pass
from dist_repro.data.reader import FirstBatches, ResumableLoader
from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.rng import dataset_generators, global_generators
from dist_repro.tensorflow import private_data
from dist_repro.tensorflow.data import iterators
from dist_repro.tensorflow.data.feed import UNKNOWN, Feed, replay
from dist_repro.tensorflow.data.graph import Pipeline
from dist_repro.tensorflow.data.overlap import Reading
from dist_repro.tensorflow.variables import Value
from dist_repro.trace import fingerprints

#: A larger checkpoint of an iterator, which holds its shuffle buffer, is not kept.
MAX_CHECKPOINT = 256 << 20
DATASETS = (tf.data.Dataset, tf.distribute.DistributedDataset)
_OWN_NOTES = ("last", "checkpoint", "variables")
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")


class _Spot(NamedTuple):
    """Where a pass stands: in which copy of the pipeline, and after how many of its elements."""

    segment: int = 0
    offset: int = 0


class _Element(NamedTuple):
    spot: _Spot
    batch: object
    iterator: tf.data.Iterator
    #: What its copy of the pipeline holds for the variables that it reads.
    values: list[Value]


class PipelineReader(Feed):
    def __init__(self, given: tf.data.Dataset | tf.distribute.DistributedDataset, *, own_seeds: bool = True) -> None:
        dataset, self._distribute, sharded_later = private_data.undistributed(given)
        self._pipeline = Pipeline(dataset, sharded_later=sharded_later, own_seeds=own_seeds)
        super().__init__("data", sharding.choose(shard=False), shuffled=False)
        self._spec, self.endless = given.element_spec, self._pipeline.endless
        self.distributed = self._distribute is not None
        self._size = int(dataset.cardinality())
        self._layout: dict[str, object] = {"pipeline": self._pipeline.stages(), "batch_size": None, "world_size": 1}
        self._checkpoints = self.endless and not (self._pipeline.repeats or self.distributed)
        self._checkpoints &= self._pipeline.can_be_checkpointed()
        #: Of the pass that is being trained on: its iterator, and the latest batches with the places after them.
        self._iterator: tf.data.Iterator | None = None
        self._latest: deque[tuple[list[int], object]] = deque(maxlen=2)
        self._values = self._pipeline.values
        #: A fingerprint of the batch before a place, the iterator's checkpoint at or before it, and the values that
        #: the pass began with, if training has changed those variables since.
        self._notes: dict[str, Any] = {}
        if self._pipeline.runs_python:
            self._refuse_python_draws()

    def _refuse_python_draws(self) -> None:
        with dataset_generators.preserved([]):
            before = global_generators.host_positions()
            next(iter(self._pipeline.build(0, 0, 0, 0)), None)
            draws = before != global_generators.host_positions()
        if draws:
            raise ReproError(
                "is a pipeline whose Python code draws from `random` or `np.random`, on a thread that runs ahead of "
                "the steps. Draw with tf.random in a map(), or read the data in a keras.utils.PyDataset."
            )

    def layout(self) -> dict[str, object]:
        return self._layout

    def content(self) -> str | None:
        return self._pipeline.sources()

    def length(self) -> int:
        return self._size if self._size >= 0 and not self.distributed else UNKNOWN

    def spec(self) -> object:
        return self._spec

    def preview(self) -> tf.data.Dataset:
        return self._pipeline.build(0, 0, 0, 0).take(1)

    def copy_for(self, epoch: int) -> tf.data.Dataset | tf.distribute.DistributedDataset:
        """One pass, for Keras to read by itself. Reading it moves nothing."""
        dataset = self._pipeline.build(self.seed, current().rank, epoch, 0)
        dataset = dataset.repeat() if self._pipeline.repeats else dataset
        return self._distribute(dataset) if self._distribute else dataset

    def reading(self, ranks: int) -> Reading:
        batch = fingerprints.of(self._latest[-1][1]).result() if self._latest else None
        return Reading(self._pipeline.samples() if batch else None, batch, self._pipeline.before_shard(ranks))

    def open(self) -> tuple[Pass, reader.Batches]:
        current_pass = self.passes.open(UNKNOWN, self.passes.next_start().order)
        return current_pass, self._batches(current_pass)

    def _batches(self, current_pass: Pass) -> reader.Batches:
        """A finite pass reads one batch ahead, to know its last."""
        epoch, elements = current_pass.start.epoch, self._elements(current_pass)
        element = next(elements, None)
        while element is not None:
            (spot, batch, iterator, values), element = element, None if self.endless else next(elements, None)
            if element is None and not self.endless:
                current_pass.length = current_pass.taken + 1
            current_pass.order = list(spot) if self._pipeline.repeats else None
            if current_pass.taken != current_pass.start.batches or not self.passes.training:
                self._latest.append(([epoch, current_pass.taken + 1], batch))
                self._iterator, self._values = iterator if self._checkpoints else None, values
            yield self._fingerprinted(batch)
            if self.endless:
                element = next(elements, None)

    def _elements(self, current_pass: Pass) -> Iterator[_Element]:
        epoch, position, order = current_pass.start
        first = _Spot(*order) if order else _Spot(0, position)
        for segment in itertools.count(first.segment) if self._pipeline.repeats else [0]:
            goes_on = segment == first.segment and first.offset
            with self._pipeline.with_values(self._notes.get("variables") if goes_on else None):
                dataset, values = self._pipeline.build(self.seed, current().rank, epoch, segment), self._pipeline.values
            iterator, offset = iter(self._distribute(dataset) if self._distribute else dataset), 0
            if goes_on:
                iterator = self._catch_up(dataset, iterator, [epoch, position], offset := first.offset)
            for offset, batch in enumerate(iterator, offset + 1):  # noqa: B020
                yield _Element(_Spot(segment, offset), batch, iterator, values)
            if not offset:
                return

    def _catch_up(
        self, dataset: tf.data.Dataset, iterator: tf.data.Iterator, place: list[int], count: int
    ) -> tf.data.Iterator:
        """An iterator after so many elements."""
        (epoch, done), saved = self._notes.get("checkpoint") or ((None, 0), [])
        if self._checkpoints and epoch == place[0] and done <= count:
            with suppress(tf.errors.OpError):  # as from another release of TensorFlow
                iterators.restore(restored := iter(dataset), saved)
                iterator, count = restored, count - done
        last = replay(iterator, count, f"Replaying {self.name!r} up to the checkpoint")
        expected = self._notes.get("last")
        if count and expected and expected[0] == place and fingerprints.of(last).result() != expected[1]:
            self.passes.problems.append(
                f"The pipeline of {self.name!r} gave another batch {place[1]} of epoch {place[0]} than before. Its "
                "files have changed, or it reads a Python object that training changes."
            )
        return iterator

    def notes(self) -> dict[str, object]:
        place = list(self.passes.position()[:2])
        for after, batch in self._latest:
            if after == place:
                self._notes["last"] = [place, fingerprints.of(batch).result()]
        if self._iterator is not None and self._latest[-1][0] == place:
            self._checkpoint(place)
        if self._latest and (not place[1] or self._latest[-1][0][0] == place[0]):
            self._notes.pop("variables", None)
            if place[1] and self._pipeline.variables_differ(self._values):
                self._notes["variables"] = self._values
        return {**super().notes(), **self._notes}

    def _checkpoint(self, place: list[int]) -> None:
        self._checkpoints = False
        with suppress(tf.errors.OpError):
            saved = iterators.save(self._iterator)
            if sum(map(len, saved)) <= MAX_CHECKPOINT:
                self._notes["checkpoint"], self._checkpoints = [place, saved], True

    def load_notes(self, notes: Mapping[str, Any], *, same_layout: bool) -> None:
        super().load_notes(notes, same_layout=same_layout)
        self._notes = {name: one for name, one in notes.items() if same_layout and name in _OWN_NOTES}
        self._iterator = None
        self._latest.clear()


def draws(data: tf.data.Dataset | tf.distribute.DistributedDataset) -> bool:
    """Whether two passes over it may differ."""
    stages = list(private_data.stages_of(private_data.undistributed(data)[0]))
    names = (base.__name__ for stage in stages for base in type(stage).__mro__)
    return any("Shuffle" in name or "Random" in name for name in names) or any(
        map(private_data.has_stateful_function, stages)
    )


def _is_for_the_framework() -> bool:
    """TensorFlow and Keras need an iterator of their own kind, as `model.evaluate(dataset)` does."""
    caller = sys._getframe(2).f_globals.get("__name__", "")
    return caller.partition(".")[0] in _FRAMEWORKS or not tf.executing_eagerly()


class _Resumable(ResumableLoader):
    """Joins the class of a dataset that is in `state`, so that any loop over that one object is counted."""

    _dist_repro_reader: PipelineReader
    _dist_repro_class: type[tf.data.Dataset]

    def _current_reader(self) -> PipelineReader:
        return self._dist_repro_reader

    def __len__(self) -> int:
        if not hasattr(self._dist_repro_class, "__len__"):
            raise TypeError("A distributed dataset has no length.")
        return int(self._dist_repro_class.__len__(self))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[object]:
        return self._dist_repro_class.__iter__(self) if _is_for_the_framework() else ResumableLoader.__iter__(self)

    def take(self, count: int | tf.Tensor, name: str | None = None) -> tf.data.Dataset:
        taken = self._dist_repro_class.take(self, count, name)
        if tf.executing_eagerly() and int(count) >= 0:
            vars(taken).update(loader=self, limit=int(count))
            _join(_Taken, taken)
        return taken


class _Taken(FirstBatches):
    _dist_repro_class: type[tf.data.Dataset]

    def __iter__(self) -> Iterator[object]:
        return self._dist_repro_class.__iter__(self) if _is_for_the_framework() else FirstBatches.__iter__(self)


@functools.cache
def _joined(ours: type, stock: type) -> type:
    """Python lets an object change to a subclass only if its own class is the first base."""
    stock = getattr(stock, "_dist_repro_class", stock)
    methods = {name: value for name, value in vars(ours).items() if callable(value)}
    members = {**methods, "_dist_repro_class": stock, "__module__": __name__}
    joined: type = type(stock)(stock.__name__, (stock, ours), members)
    return joined


def _join(ours: type, dataset: tf.data.Dataset) -> None:
    dataset.__class__ = _joined(ours, dataset.__class__)


def adopt(dataset: tf.data.Dataset | tf.distribute.DistributedDataset) -> ResumableLoader:
    vars(dataset)["_dist_repro_reader"] = PipelineReader(dataset)
    _join(_Resumable, dataset)
    adopted: ResumableLoader = dataset
    return adopted
