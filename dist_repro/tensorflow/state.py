"""TensorFlow and Keras objects in a run's `state`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypedDict

import tensorflow as tf

from dist_repro.data.reader import ResumableLoader
from dist_repro.errors import ReproError, warn
from dist_repro.process.steps import Observer, Step
from dist_repro.state.attributes import Boundary
from dist_repro.state.entries import Entry, LoaderEntry, check_shapes
from dist_repro.state.registry import path
from dist_repro.tensorflow import horovod, inspector, private, private_keras, seed_variables, variables
from dist_repro.tensorflow.data import pipelines
from dist_repro.tensorflow.data.iterators import PASS_THE_DATASET, IteratorEntry
from dist_repro.tensorflow.data.loose import LooseData
from dist_repro.tensorflow.data.overlap import OverlapCheck, Source
from dist_repro.tensorflow.data.py_datasets import PyDatasetLoader, PyDatasetReader
from dist_repro.tensorflow.data.reshuffles import Reshuffles
from dist_repro.tensorflow.graphs import StepWatcher
from dist_repro.tensorflow.kept_values import KeptValues
from dist_repro.tensorflow.private import Variable
from dist_repro.tensorflow.untracked import UntrackedCheck
from dist_repro.tensorflow.variables import Value


def _is_in_state(entry: Entry, boundary: Boundary) -> bool:
    """If not, it was found in one of the script's variables."""
    return id(entry.target) in boundary.entries


class _Variables(Entry):
    """An object's variables. They are stored by position, since Keras's names count the layers that it has made."""

    kind = "tensorflow variables"

    def variables(self) -> list[Variable]:
        target = self.target
        if private_keras.is_metric(target):
            return list(target.variables)
        if not isinstance(target, tf.__internal__.tracking.Trackable) or isinstance(target, tf.Variable):
            return [target]
        seeds = {id(variables.first_copy(generator.state)) for generator in seed_variables.generators_of(target)}
        reached = filter(private_keras.is_variable, tf.train.TrackableView(target).descendants())
        distinct = {id(variables.first_copy(variable)): variable for variable in reached}
        return [variable for key, variable in distinct.items() if key not in seeds]

    def roots(self) -> Mapping[str, object]:
        return {} if private_keras.is_variable(self.target) else {"": self.target}

    def covered(self) -> Sequence[object]:
        if private_keras.is_layer(self.target):
            return private_keras.layers_of(self.target)
        is_module = isinstance(self.target, tf.Module) and not private_keras.is_metric(self.target)
        parts = tf.train.TrackableView(self.target).descendants() if is_module else [self.target]
        return list(filter(inspector.is_module, parts))

    def follow_attributes(self, boundary: Boundary) -> None:
        """The generators of an object in `state` are part of the RNG state. Any other's count as its attributes."""
        held: dict[str, object] = {f"variable {index}": one for index, one in enumerate(self.variables())}
        if _is_in_state(self, boundary) and self.replicated and self.roots():
            boundary.entries.update(map(id, seed_variables.generators_of(self.target)))
        super().follow_attributes(boundary._replace(names={**held, **boundary.names}))

    def state(self) -> Any:
        return variables.read(self.variables())

    def fingerprinted(self) -> object:
        return self.variables()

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
    _sampled: list[Callable[[], list[tf.Tensor]]] | None = None
    may_have_thawed = False

    def _trainable(self) -> list[tf.Variable]:
        return [variables.first_copy(one) for one in self.variables() if one.trainable]

    def sample(self, *, anew: bool = False) -> list[tf.Tensor]:
        """Return its two smallest trainable variables, since TensorFlow takes long over each eager op.

        A reading `anew` is compared with the one before, so others are chosen only after it.
        """
        if self._sampled is None or (self.may_have_thawed and not anew):
            smallest = sorted(self._trainable(), key=lambda one: one.shape.num_elements() or 0)[:2]
            self._sampled = list(map(private.direct_read, smallest))
        self.may_have_thawed = anew
        return [read()[0] for read in self._sampled]

    def count_non_finite(self) -> int:
        floating = (one for one in self._trainable() if one.dtype.is_floating)
        return sum(int(tf.math.count_nonzero(~tf.math.is_finite(one))) for one in floating)

    def facts(self) -> Mapping[str, str]:
        reduction = next(map(private_keras.reduction_of, self.variables()), None)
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
        #: For `fit`, by name: each of Keras's functions, with the values that it was traced with. See `fit_traces.py`.
        self.traced: dict[str, tuple[object, Any]] = {}
        #: Whether those traces are an earlier launch's.
        self.must_trace = False
        #: What release 0.2.0 had saved of `fit`, until a call goes on from it.
        self.released_fit: dict[str, Any] | None = None

    def variables(self) -> list[Variable]:
        return private_keras.weights_of(self.target) if private_keras.is_built(self.target) else []

    def replaceable(self) -> Mapping[str, object]:
        optimizer = vars(self.target).get("optimizer")
        return {"optimizer": optimizer} if private_keras.is_optimizer(optimizer) else {}

    def notes(self) -> Mapping[str, object] | None:
        return {**(self.released_fit or {}), **(super().notes() or {})} or None

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        super().load(state, notes, exact=exact)
        self.released_fit = dict(notes) if notes and "epochs" in notes else None


class _OptimizerState(TypedDict, total=False):
    #: For each variable that it has slots for, the name of the entry that holds it and its index there.
    trains: list[Any]
    variables: list[Value]
    #: If some of those are in no entry, its count of updates and its learning rate, which it has before its slots.
    settings: list[Value]


class _Optimizer(_Variables):
    """A Keras optimizer.

    Its slots are made at the first update, so a resume has to make them, for the same variables.
    """

    def __init__(self, target: private.Optimizer) -> None:
        super().__init__(target)
        if private_keras.counts_in_python(target):
            raise ReproError(
                "is Keras 2's Nadam, whose updates depend on the step at which it was traced. Use "
                "keras.optimizers.legacy.Nadam."
            )
        self.kind = f"keras optimizer {type(target).__name__}"
        self.holders: Mapping[str, _Variables] = {}
        self._is_in_state = False
        #: The state and the notes to load once it has its slots.
        self._waiting: tuple[_OptimizerState, object] | None = None

    def variables(self) -> list[Variable]:
        return private_keras.optimizer_variables(self.target)

    def covered(self) -> Sequence[object]:
        return []

    def follow_attributes(self, boundary: Boundary) -> None:
        """`prepare` names the holders for an optimizer in `state`."""
        held = {name: one for name, one in boundary.names.items() if name.endswith(("']", "] itself"))}
        wanted = {name: one for name, one in held.items() if inspector.is_module(one) or private_keras.is_variable(one)}
        self.holders = {
            name: ModelEntry(one) if private_keras.is_layer(one) else _Module(one) for name, one in wanted.items()
        }
        self._is_in_state = any(one is self.target for one in held.values())
        Entry.follow_attributes(self, boundary)

    def fingerprinted(self) -> object:
        return Entry.fingerprinted(self)

    def state(self) -> _OptimizerState:
        if self._waiting:
            return self._waiting[0]
        if not self._is_in_state and private_keras.accumulates(self.target):
            raise ReproError(
                f"A {self.kind} has backward_passes_per_step, so saves must wait for its updates. Make it before the "
                "Run, and add it to `state`."
            )
        places = {
            private_keras.variable_key(variable): [name, index]
            for name, owner in self.holders.items()
            for index, variable in enumerate(owner.variables())
        }
        trained = [places.get(key) for key in private_keras.optimized_keys(self.target)]
        if None in trained and self._is_in_state:
            raise ReproError(
                f"A {self.kind} updates variables that are not in `state`. Add every model and variable it trains."
            )
        found = _OptimizerState(trains=trained, variables=super().state())
        if None in trained:
            found["settings"] = variables.read(private_keras.optimizer_settings(self.target))
        return found

    def _must_wait(self, state: _OptimizerState) -> bool:
        """Only its first update shows which variables outside `state` it trains."""
        return None in state["trains"] and not private_keras.optimized_keys(self.target)

    def check(self, state: _OptimizerState, *, exact: bool) -> None:
        if self._must_wait(state):
            return
        if state["trains"] and not private_keras.optimized_keys(self.target):
            held = {name: owner.variables() for name, owner in self.holders.items()}
            private_keras.build_optimizer(self.target, [held[name][index] for name, index in state["trains"]])
        now = self.state()
        if state["trains"] != now["trains"]:
            raise ReproError("it was built for other variables. Resume before the optimizer's first update.")
        check_shapes(*(dict(enumerate(side["variables"])) for side in (state, now)))

    def load(self, state: _OptimizerState, notes: object, *, exact: bool) -> None:
        if not self._must_wait(state):
            super().load(state["variables"], notes, exact=exact)
            return
        if not self._waiting:
            private_keras.after_build(self.target, self._load_waiting)
        self._waiting = state, notes
        variables.write(private_keras.optimizer_settings(self.target), state["settings"])

    def _load_waiting(self) -> None:
        assert self._waiting is not None
        (state, notes), self._waiting = self._waiting, None
        kept = private_keras.optimizer_settings(self.target)
        values = variables.read(kept)  # the script may have set the learning rate since
        try:
            self.check(state, exact=True)
        except ReproError as error:
            raise ReproError(f"A {self.kind} cannot go on: {error} Put it and its models into `state`.") from None
        self.load(state, notes, exact=True)
        variables.write(kept, values)


class _Generator(Entry):
    """A generator. The RNG state holds it, so this entry stores nothing."""

    kind = "tensorflow generator"

    def state(self) -> None:
        return None

    def load(self, state: object, notes: object, *, exact: bool) -> None:
        """See `state`."""


def adapt(target: Any) -> Entry | None:
    if private_keras.is_generator(target):
        return _Generator(target)
    if private_keras.is_layer(target):
        return ModelEntry(target)
    if private_keras.is_optimizer(target):
        return _Optimizer(target)
    if isinstance(target, tf.data.Iterator):
        return IteratorEntry(target)
    if isinstance(target, tf.distribute.DistributedIterator):
        raise ReproError(f"is the iterator of a distributed dataset, which cannot be saved. {PASS_THE_DATASET}")
    if isinstance(target, pipelines.DATASETS):
        return LoaderEntry(pipelines.adopt(target))
    if private_keras.is_py_dataset(target):
        return LoaderEntry(PyDatasetLoader(target))
    if private_keras.is_metric(target):
        return _Variables(target)
    if isinstance(target, tf.Module) or private_keras.is_variable(target):
        return _Module(target)
    return None


def check_iterable(iterable: object) -> None:
    if isinstance(iterable, ResumableLoader):
        return
    if isinstance(iterable, (*pipelines.DATASETS, tf.data.Iterator)) or private_keras.is_py_dataset(iterable):
        warn(
            f"run.steps() was given a {type(iterable).__name__.lstrip('_')} that is not in `state`, so a resume starts "
            "it again. Put the finished tf.data.Dataset or PyDataset into `state`, and pass that very object."
        )


def _handles(target: object) -> list[int]:
    """The ids of the handles of the variables in a model, a module or a variable."""
    entry = adapt(target) if inspector.is_module(target) or private_keras.is_variable(target) else None
    held = entry.variables() if isinstance(entry, _Variables) else []
    return [id(copy.handle) for variable in held for copy in variables.copies(variable)]


def prepare(entries: Mapping[str, Entry], *, pin: bool) -> Sequence[Observer]:
    owners = {name: entry for name, entry in entries.items() if isinstance(entry, _Module)}
    sources: dict[str, Source] = {}
    for name, entry in entries.items():
        if isinstance(entry, ModelEntry) and not private_keras.is_built(entry.target):
            raise ReproError(
                f"{path(name)} is not built. Give it an Input, or call it on one batch, inside "
                "dist_repro.shared('setup')."
            )
        if isinstance(entry, _Module) and any(map(private_keras.is_on_tpu, entry.variables()[:1])):
            raise ReproError(f"{path(name)} is under a TPUStrategy, which is not supported. Train on CPUs or GPUs.")
        if isinstance(entry, _Optimizer):
            entry.holders = owners
        elif isinstance(entry, (_Module, _Generator)) and not private_keras.is_variable(entry.target):
            seed_variables.track(**{name: entry.target})
        elif isinstance(entry, IteratorEntry):
            sources[name] = entry
        elif isinstance(entry, LoaderEntry) and isinstance(entry.reader, (pipelines.PipelineReader, PyDatasetReader)):
            entry.reader.rename(name)
            sources[name] = entry.reader
    if private.started() and not tf.executing_eagerly() and not sources:  # a tf.compat.v1 graph
        return []
    shared = {name: source for name, source in sources.items() if not entries[name].per_rank}
    observers: list[Observer] = [OverlapCheck(shared)]
    observers += [entry for entry in entries.values() if isinstance(entry, IteratorEntry)]
    held = [entry.target for entry in entries.values()]
    observers += [
        KeptValues({name: entry.target for name, entry in entries.items()}, _handles),
        LooseData(held),
        Reshuffles(),
    ]
    optimizers = [entry.target for entry in entries.values() if isinstance(entry, _Optimizer)]
    observers += [_UnreadCheck(entries, sources), *horovod.observers(owners, optimizers)]
    return [*observers, StepWatcher(), UntrackedCheck(held)]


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
