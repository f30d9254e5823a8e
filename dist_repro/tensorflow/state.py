"""TensorFlow and Keras objects in a run's `state`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypedDict, cast

import tensorflow as tf

from dist_repro.data.reader import ResumableLoader
from dist_repro.errors import ReproError, warn
from dist_repro.process.steps import Observer, Step
from dist_repro.state.entries import Entry, LoaderEntry, check_shapes
from dist_repro.tensorflow import horovod, private, seed_variables, variables
from dist_repro.tensorflow.data import pipelines
from dist_repro.tensorflow.data.iterators import PASS_THE_DATASET, IteratorEntry
from dist_repro.tensorflow.data.overlap import OverlapCheck, Source
from dist_repro.tensorflow.data.py_datasets import PyDatasetLoader, PyDatasetReader
from dist_repro.tensorflow.fit_state import FitState
from dist_repro.tensorflow.graphs import StepWatcher
from dist_repro.tensorflow.private import Variable

_DATASETS = (tf.data.Dataset, tf.distribute.DistributedDataset)


class _Variables(Entry):
    """An object's variables. They are stored by position, since Keras's names count the layers that it has made."""

    kind = "tensorflow variables"

    def variables(self) -> list[Variable]:
        target = self.target
        if private.is_metric(target):
            return list(target.variables)
        if not isinstance(target, tf.__internal__.tracking.Trackable) or isinstance(target, tf.Variable):
            return [target]
        seeds = {id(variables.first_copy(generator.state)) for generator in seed_variables.generators_of(target)}
        reached = filter(private.is_variable, tf.train.TrackableView(target).descendants())
        distinct = {id(variables.first_copy(variable)): variable for variable in reached}
        return [variable for key, variable in distinct.items() if key not in seeds]

    def state(self) -> Any:
        return variables.read(self.variables())

    def check(self, state: Any, *, exact: bool) -> None:
        check_shapes(
            *({f"variable {index}": value for index, value in enumerate(side)} for side in (state, self.state()))
        )

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        variables.write(self.variables(), state)
        variables.write_replicas(self.variables(), (notes or {}).get("replicas", {}))

    def notes(self) -> Mapping[str, object] | None:
        replicas = variables.read_replicas(self.variables())
        return {"replicas": replicas} if replicas else None


class _Module(_Variables):
    replicated = True
    _sampled: list[tf.Variable] | None = None

    def _trainable(self) -> list[tf.Variable]:
        return [variables.first_copy(one) for one in self.variables() if one.trainable]

    def sample(self, *, anew: bool = False) -> list[tf.Tensor]:
        """Return its two smallest trainable variables, since TensorFlow takes long over each eager op."""
        if anew or self._sampled is None:
            self._sampled = sorted(self._trainable(), key=lambda one: one.shape.num_elements() or 0)[:2]
        return [variable.read_value() for variable in self._sampled]

    def count_non_finite(self) -> int:
        floating = (one for one in self._trainable() if one.dtype.is_floating)
        return sum(int(tf.math.count_nonzero(~tf.math.is_finite(one))) for one in floating)

    def facts(self) -> Mapping[str, str]:
        reduction = next(map(private.reduction_of, self.variables()), None)
        return {"reduction": reduction} if reduction else {}

    def weights(self) -> Mapping[str, object]:
        return {"": variables.read(variable for variable in self.variables() if variable.trainable)}


class ModelEntry(_Module):
    """A Keras model or layer.

    Its state is what `set_weights` takes, and its layers' seeds are part of the RNG state.
    """

    kind = "keras.Layer"

    def __init__(self, target: tf.keras.layers.Layer) -> None:
        super().__init__(target)
        if not private.is_built(target):
            raise ReproError(
                "is not built. Give it an Input, or call it on one batch, inside dist_repro.shared('setup')."
            )
        #: What `fit` needs to go on: returned by this function while it runs, and kept here in between.
        self.fit_state: Callable[[], FitState | None] = lambda: None

    def variables(self) -> list[Variable]:
        return private.weights_of(self.target)

    def notes(self) -> Mapping[str, object] | None:
        of_fit: Mapping[str, object] = self.fit_state() or {}
        return {**of_fit, **(super().notes() or {})} or None

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        super().load(state, notes, exact=exact)
        of_fit = {name: value for name, value in (notes or {}).items() if name != "replicas"}
        resumed = cast(FitState, {**of_fit, "resumed": True}) if of_fit else None
        self.fit_state = lambda: resumed


class _OptimizerState(TypedDict):
    #: For each variable that it has slots for, the name of the entry that holds it and its index there.
    trains: list[Any]
    variables: list[variables.Value]


class _Optimizer(_Variables):
    """A Keras optimizer.

    Its slots are made at the first update, so a resume has to make them, for the same variables.
    """

    def __init__(self, target: private.Optimizer) -> None:
        super().__init__(target)
        if private.counts_in_python(target):
            raise ReproError(
                "is Keras 2's Nadam, whose updates depend on the step at which it was traced. Use "
                "keras.optimizers.legacy.Nadam."
            )
        self.kind = f"keras optimizer {type(target).__name__}"
        self.owners: Mapping[str, _Variables] = {}

    def variables(self) -> list[Variable]:
        return private.optimizer_variables(self.target)

    def state(self) -> _OptimizerState:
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

    def check(self, state: _OptimizerState, *, exact: bool) -> None:
        if state["trains"] and not private.optimized_keys(self.target):
            held = {name: owner.variables() for name, owner in self.owners.items()}
            private.build_optimizer(self.target, [held[name][index] for name, index in state["trains"]])
        now = self.state()
        if state["trains"] != now["trains"]:
            raise ReproError("it was built for other variables. Resume before the optimizer's first update.")
        check_shapes(*(dict(enumerate(side["variables"])) for side in (state, now)))

    def load(self, state: _OptimizerState, notes: object, *, exact: bool) -> None:
        super().load(state["variables"], notes, exact=exact)


class _Generator(Entry):
    """A generator. The RNG state holds it, so this entry stores nothing."""

    kind = "tensorflow generator"

    def state(self) -> None:
        return None

    def load(self, state: object, notes: object, *, exact: bool) -> None:
        """See `state`."""


def adapt(target: Any) -> Entry | None:
    if private.is_generator(target):
        return _Generator(target)
    if private.is_layer(target):
        return ModelEntry(target)
    if private.is_optimizer(target):
        return _Optimizer(target)
    if isinstance(target, tf.data.Iterator):
        return IteratorEntry(target)
    if isinstance(target, tf.distribute.DistributedIterator):
        raise ReproError(f"is the iterator of a distributed dataset, which cannot be saved. {PASS_THE_DATASET}")
    if isinstance(target, _DATASETS):
        return LoaderEntry(pipelines.adopt(target))
    if private.is_py_dataset(target):
        return LoaderEntry(PyDatasetLoader(target))
    if private.is_metric(target):
        return _Variables(target)
    if isinstance(target, tf.Module) or private.is_variable(target):
        return _Module(target)
    return None


def check_iterable(iterable: object) -> None:
    if isinstance(iterable, ResumableLoader):
        return
    if isinstance(iterable, (*_DATASETS, tf.data.Iterator)) or private.is_py_dataset(iterable):
        warn(
            f"run.steps() was given a {type(iterable).__name__.lstrip('_')} that is not in `state`, so a resume starts "
            "it again. Put the finished tf.data.Dataset or PyDataset into `state`, and pass that very object."
        )


def prepare(entries: Mapping[str, Entry], *, pin: bool) -> Sequence[Observer]:
    owners = {name: entry for name, entry in entries.items() if isinstance(entry, _Module)}
    sources: dict[str, Source] = {}
    for name, entry in entries.items():
        if isinstance(entry, _Optimizer):
            entry.owners = owners
        elif isinstance(entry, (_Module, _Generator)) and not private.is_variable(entry.target):
            seed_variables.track(**{name: entry.target})
        elif isinstance(entry, IteratorEntry):
            sources[name] = entry
        elif isinstance(entry, LoaderEntry) and isinstance(entry.reader, (pipelines.PipelineReader, PyDatasetReader)):
            entry.reader.rename(name)
            sources[name] = entry.reader
    if not (private.started() and tf.executing_eagerly()) and not sources:
        return []
    shared = {name: source for name, source in sources.items() if not entries[name].per_rank}
    observers: list[Observer] = [OverlapCheck(shared)]
    observers += [entry for entry in entries.values() if isinstance(entry, IteratorEntry)]
    optimizers = [entry.target for entry in entries.values() if isinstance(entry, _Optimizer)]
    return [*observers, _UnreadCheck(entries, sources), *horovod.observers(owners, optimizers), StepWatcher()]


class _UnreadCheck(Observer):
    def __init__(self, entries: Mapping[str, Entry], sources: Mapping[str, Source]) -> None:
        self._passes = [entry.reader.passes for entry in entries.values() if isinstance(entry, LoaderEntry)]
        self._names = [] if any(isinstance(one, IteratorEntry) for one in sources.values()) else list(sources)
        self._steps = 0

    def after_step(self, step: Step) -> None:
        self._steps += 1
        if self._steps == 2 and self._names and not any(one.ever_stepped for one in self._passes):
            warn(
                f"The steps are not reading state[{self._names[0]!r}] itself, so a resume would start their data "
                "again. Loop with `for batch in run.steps(dataset)` over the very object that is in `state`, outside "
                "any tf.function and without as_numpy_iterator()."
            )
