"""Makes the data that `model.fit` takes resumable. What is not in the run's `state` is saved with the call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from types import GeneratorType
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from dist_repro.data.position import Position
from dist_repro.data.reader import Reader, ResumableLoader
from dist_repro.errors import ReproError, check_integer
from dist_repro.run.core import RunCore
from dist_repro.state.entries import LoaderEntry
from dist_repro.state.known import Known
from dist_repro.tensorflow import private_keras, replicas
from dist_repro.tensorflow.data.batches import Batches
from dist_repro.tensorflow.data.feed import Feed
from dist_repro.tensorflow.data.pipelines import DATASETS, PipelineReader
from dist_repro.tensorflow.data.py_datasets import PyDatasetReader
from dist_repro.tensorflow.data.python_generators import GeneratorReader
from dist_repro.tensorflow.feeder import Feeder

_KERAS_BATCH_SIZE = 32
_WHAT_IT_TAKES = "Pass arrays, a tf.data.Dataset in place of its iterator, a PyDataset, a generator or a Batches."


def is_arrays(data: object) -> bool:
    parts = tf.nest.flatten(data)
    return bool(parts) and all(hasattr(one, "shape") or np.isscalar(one) or one is None for one in parts[:64])


def split_off(arrays: tuple[Any, ...], share: float) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The rows to train on, and the last ones to validate on, as Keras divides them."""
    rows = len(tf.nest.flatten(arrays)[0])
    count = math.floor(rows * (1.0 - share))
    if not 0 < count < rows:
        raise ReproError(f"validation_split={share!r} leaves no rows on one side, of {rows}. Choose another share.")
    return (
        tf.nest.map_structure(lambda array: array[:count], arrays),
        tf.nest.map_structure(lambda array: array[count:], arrays),
    )


def as_arrays(model: tf.keras.Model, *parts: object) -> tuple[Any, ...]:
    """`x`, `y` and the sample weights, in the types that Keras would train on."""
    floats = private_keras.keras_of(model).backend.floatx()

    def convert(value: Any) -> object:
        if isinstance(value, Mapping):
            return {name: convert(item) for name, item in value.items()}
        if isinstance(value, (list, tuple)) and any(np.ndim(item) for item in value[:1] if type(item) is not list):
            return tuple(map(convert, value))
        if tf.is_tensor(value):
            return tf.cast(value, floats) if value.dtype == tf.float64 else value
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
        array = array[:, None] if type(value).__name__ == "Series" else array
        return array.astype(floats, copy=False) if array.dtype.kind == "f" else array

    return tuple(convert(part) for part in parts if part is not None)


def batches_of(model: tf.keras.Model, core: RunCore, arrays: tuple[Any, ...], size: object, shuffle: object) -> Batches:
    """As in Keras, a strategy's workers share each batch, and otherwise a rank trains on all that it is given."""
    size = check_integer("batch_size", _KERAS_BATCH_SIZE if size is None else size, 1)
    job, given = core.job, arrays[0] if len(arrays) == 1 else arrays
    if replicas.has_several_workers(model.distribute_strategy):
        return Batches(given, batch_size=max(1, size // job.world_size), shuffle=bool(shuffle))
    name = "data" if job.world_size == 1 else f"data of rank {job.rank}"
    return Batches(given, batch_size=size, shuffle=bool(shuffle), shard=False, name=name)


class _Loader(ResumableLoader):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def _current_reader(self) -> Reader:
        return self._reader


class Inputs:
    """The data of one call of `fit`."""

    def __init__(self, core: RunCore) -> None:
        self._core = core
        #: By role, the data that is not in `state`.
        self._own: dict[str, LoaderEntry] = {}

    def is_in_state(self, data: object) -> bool:
        return any(entry.given is data for entry in self._core.registry.loaders.values())

    def feed(self, role: str, data: Any) -> Feed:
        core = self._core
        entry = next((entry for entry in core.registry.loaders.values() if entry.given is data), None)
        if entry is None:
            try:
                loader = data if isinstance(data, ResumableLoader) else _Loader(self._reader_of(role, data))
            except ReproError as error:
                raise ReproError(f"The {role} of fit() {error}") from None
            entry = self._own[role] = LoaderEntry(loader)
            entry.follow_attributes(Known(core.registry).boundary())
        if not isinstance(entry.reader, Feed):
            raise ReproError(f"The {role} of fit() is a {type(data).__name__}. {_WHAT_IT_TAKES}")
        return entry.reader

    def _reader_of(self, role: str, data: Any) -> Feed:
        feed: Feed
        if isinstance(data, GeneratorType):  # a later call may go on with it
            kept = self._core.guide.calls.kept
            feed = kept[id(data)] = kept.get(id(data)) or GeneratorReader(data, role)
        elif isinstance(data, DATASETS):
            feed = PipelineReader(data, own_seeds=False)
        elif private_keras.is_py_dataset(data):
            feed = PyDatasetReader(data)
        else:
            raise ReproError(f"is a {type(data).__name__}, which cannot be resumed. {_WHAT_IT_TAKES}")
        feed.rename(role)
        return feed

    def go_on_from(self, saved: Mapping[str, Any]) -> None:
        """Begin after the passes of an earlier call, so that this one does not repeat their orders."""
        if "data" in self._own and "data" in saved:
            state = saved["data"]["state"]
            self._own["data"].reader.passes.set_epoch(state["epoch"] + bool(state["position"]))

    def join_run(self) -> None:
        """Have the run's steps move the training data on."""
        if entry := self._own.get("data"):
            self._core.inbox.own.append(entry.reader.passes)
            entry.reader.passes.adopt(self._core.inbox)

    def leave_run(self) -> None:
        if (entry := self._own.get("data")) and entry.reader.passes in self._core.inbox.own:
            self._core.inbox.own.remove(entry.reader.passes)

    def capture(self) -> dict[str, Any]:
        saved = {}
        for role, entry in self._own.items():
            changes = entry.changed_attributes(by_hand=False)
            if changes.refusal:
                raise ReproError(f"Training changes what a checkpoint cannot store: the {role}'s {changes.refusal}.")
            saved[role] = {"state": entry.state(), "notes": entry.notes(), "attributes": changes.values}
            saved[role]["content"] = entry.reader.content()
        return saved

    def load(self, saved: Mapping[str, Any]) -> list[str]:
        """Return how the data differs from the saved call's."""
        problems = []
        for role in sorted(self._own.keys() & saved.keys()):
            entry, then = self._own[role], saved[role]
            if entry.attributes:
                problems += [f"The {role}'s {one}." for one in entry.attributes.restore(then["attributes"])]
                entry.attributes.settle()
            is_same = (then["state"]["layout"], then["content"]) == (entry.reader.layout(), entry.reader.content())
            if not is_same:
                problems.append(
                    f"The {role} of fit() is not what it was: its values, its batch size or its order have changed. If "
                    "the script draws them, do that before run.resume(), or inside `with dist_repro.shared('data'):`."
                )
            entry.load(then["state"], then["notes"], exact=is_same)
        return problems

    def catch_up(self) -> list[str]:
        """Run generators on to their saved places, and return what that has shown."""
        readers = [entry.reader for entry in self._own.values() if isinstance(entry.reader, GeneratorReader)]
        for reader in readers:
            reader.catch_up()
        return [problem for reader in readers for problem in reader.problems]


class Validation:
    """Validates on data that draws or counts as it is read. Each pass depends on the epoch, and on nothing before."""

    def __init__(self, model: tf.keras.Model, feed: Feed, steps: int | None, prepare: Callable[[Any], object]) -> None:
        if steps is None and (feed.endless or isinstance(feed, GeneratorReader)):
            raise ReproError("fit() cannot see where a pass over the validation_data ends. Pass validation_steps.")
        self._model, self._feed, self._steps = model, feed, steps
        if not isinstance(feed, PipelineReader):
            self._feeder = Feeder(model, "test_function", self._fetch, feed.spec(), prepare)
        self._batches: Iterator[object] = iter(())

    def __call__(self, epoch: int, callbacks: object) -> dict[str, object]:
        model, feed, steps = self._model, self._feed, self._steps
        options = {"callbacks": callbacks, "return_dict": True, "verbose": 0}
        if isinstance(feed, PipelineReader):
            return dict(model.evaluate(feed.copy_for(epoch), steps=steps, **options))
        steps = min(steps or feed.length(), feed.length())
        if isinstance(feed, PyDatasetReader):
            batches = (batch.value for batch in feed.batches(Position(epoch), steps))
        else:
            assert isinstance(feed, GeneratorReader)
            batches = (batch for batch in itertools.islice(feed.rest(), steps))
        self._batches = batches
        example = replicas.as_they_are(model.distribute_strategy, feed.preview().repeat())
        self._feeder.take_over()
        try:
            logs = model.evaluate(example, steps=steps, **options)
        finally:
            self._feeder.give_back()
        for _ in batches:  # a PyDataset's on_epoch_end follows its last batch
            pass
        return dict(logs)

    def trace(self) -> None:
        """Have Keras trace its step. The data stays where it is."""
        if isinstance(self._feed, PipelineReader):
            self(0, None)
        else:
            self._feeder.trace()
            self._feeder.give_back()

    def _fetch(self) -> object:
        for batch in self._batches:
            return self._feed.as_tensors(batch)
        raise ReproError("The generator of validation_data has run out. Make it go on for ever.")
