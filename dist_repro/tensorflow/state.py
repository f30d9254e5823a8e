"""TensorFlow and Keras objects in a run's `state`."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from dist_repro.errors import ReproError, warn
from dist_repro.process.steps import Observer
from dist_repro.state.entries import Entry, check_shapes
from dist_repro.tensorflow import private, seed_variables, variables
from dist_repro.tensorflow.graphs import StepWatcher


class _Variables(Entry):
    """Stored as a list, by position: Keras numbers its names by how many layers the process has made."""

    kind = "tensorflow variables"

    def variables(self) -> list[Any]:
        target = self.target
        if private.is_metric(target):
            return list(target.variables)
        if not isinstance(target, tf.__internal__.tracking.Trackable) or isinstance(target, tf.Variable):
            return [target]
        seeds = {id(variables.copies(generator.state)[0]) for generator in seed_variables.generators_of(target)}
        reached = [part for part in tf.train.TrackableView(target).descendants() if _is_variable(part)]
        return list(
            {id(variables.copies(v)[0]): v for v in reached if id(variables.copies(v)[0]) not in seeds}.values()
        )

    def state(self) -> Any:
        return variables.read(self.variables())

    def check(self, state: Any, *, exact: bool) -> None:
        check_shapes(
            *({f"variable {index}": value for index, value in enumerate(side)} for side in (state, self.state()))
        )

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        variables.write(self.variables(), state)


def _is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or (private.keras_of(value) is not None and hasattr(value, "assign_sub"))


class _Module(_Variables):
    replicated = True

    def weights(self) -> Mapping[str, Any]:
        return {"": variables.read(variable for variable in self.variables() if variable.trainable)}


class ModelEntry(_Module):
    """The state is what `model.set_weights` takes. Its layers' seeds are part of the RNG state."""

    kind = "keras.Layer"

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        if not private.is_built(target):
            raise ReproError(
                "is not built. Give it an Input, or call it on one batch, inside dist_repro.shared('setup')."
            )
        #: What `fit` needs to go on: returned by this function while it runs, and kept here in between.
        self.fit_state: Any = lambda: None

    def variables(self) -> list[Any]:
        return private.weights_of(self.target)

    def notes(self) -> Any:
        return self.fit_state()

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        super().load(state, notes, exact=exact)
        resumed = notes and {**notes, "resumed": True}
        self.fit_state = lambda: resumed


class _Optimizer(_Variables):
    """Slots are made at the first update, so a resume has to make them, for the same variables."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        if private.counts_in_python(target):
            raise ReproError(
                "is Keras 2's Nadam, whose updates depend on the step at which it was traced. Use "
                "keras.optimizers.legacy.Nadam."
            )
        self.kind = f"keras optimizer {type(target).__name__}"
        self.owners: Mapping[str, _Variables] = {}

    def variables(self) -> list[Any]:
        return private.optimizer_variables(self.target)

    def state(self) -> Any:
        places = {
            private.variable_key(variable): [name, index]
            for name, owner in self.owners.items()
            for index, variable in enumerate(owner.variables())
        }
        trained = [places.get(key) for key in private.optimized_keys(self.target)]
        if None in trained:
            raise ReproError(
                f"A {self.kind} updates variables that are not in `state`. Add every model and variable it trains."
            )
        return {"trains": trained, "variables": super().state()}

    def check(self, state: Any, *, exact: bool) -> None:
        if state["trains"] and not private.optimized_keys(self.target):
            held = {name: owner.variables() for name, owner in self.owners.items()}
            private.build_optimizer(self.target, [held[name][index] for name, index in state["trains"]])
        now = self.state()
        if state["trains"] != now["trains"]:
            raise ReproError("it was built for other variables. Resume before the optimizer's first update.")
        check_shapes(*(dict(enumerate(side["variables"])) for side in (state, now)))

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        super().load(state["variables"], notes, exact=exact)


class _Generator(Entry):
    """It is tracked, so the RNG state holds it."""

    kind = "tensorflow generator"

    def state(self) -> Any:
        return None

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        """See `state`."""


class _Iterator(Entry):
    """TensorFlow serialises an iterator only into files."""

    kind = "tf.data.Iterator"
    stable = comparable = False  # it prefetches

    def state(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            try:
                tf.train.Checkpoint(iterator=self.target).write(f"{folder}/it")
            except tf.errors.OpError as error:
                raise ReproError(
                    f"A tf.data iterator in `state` cannot be saved ({error.message.splitlines()[0]:.300}). Use "
                    "only stateless ops and no Python generator in its pipeline, or dist_repro.tensorflow.Batches."
                ) from error
            return [path.read_bytes() for path in _iterator_files(folder)]

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for path, data in zip(_iterator_files(folder), state):
                path.write_bytes(data)
            tf.train.Checkpoint(iterator=self.target).read(f"{folder}/it").assert_consumed()


def _iterator_files(folder: str) -> list[Path]:
    return [Path(folder, "it.index"), Path(folder, "it.data-00000-of-00001")]


def adapt(target: Any) -> Entry | None:
    if isinstance(target, tf.random.Generator) or private.is_seed_generator(target):
        return _Generator(target)
    if private.is_layer(target):
        return ModelEntry(target)
    if private.is_optimizer(target):
        return _Optimizer(target)
    if isinstance(target, tf.data.Iterator):
        return _Iterator(target)
    if isinstance(target, tf.data.Dataset):
        raise ReproError(
            "is a tf.data.Dataset, which has no position. Pass iter(dataset), or use dist_repro.tensorflow.Batches."
        )
    if private.is_metric(target):
        return _Variables(target)
    if isinstance(target, tf.Module) or _is_variable(target):
        return _Module(target)
    return None


def check_iterable(iterable: Any) -> None:
    if isinstance(iterable, tf.data.Dataset):
        warn(
            "run.steps() was given a tf.data.Dataset, which a resume starts again. Loop over an iterator "
            "that is in `state`, or use dist_repro.tensorflow.Batches."
        )


def prepare(entries: Mapping[str, Entry], *, pin: bool) -> Sequence[Observer]:
    owners = {name: entry for name, entry in entries.items() if isinstance(entry, _Module)}
    for name, entry in entries.items():
        if isinstance(entry, _Optimizer):
            entry.owners = owners
        elif isinstance(entry, (_Module, _Generator)) and not _is_variable(entry.target):
            seed_variables.track(**{name: entry.target})
    return [StepWatcher()] if private.started() and tf.executing_eagerly() else []
