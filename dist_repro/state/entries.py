"""How each sort of object in `state` is read and written."""

from __future__ import annotations

import math
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Callable, Protocol, TypeVar

import numpy as np

from dist_repro import frameworks
from dist_repro.checkpoint import classes
from dist_repro.checkpoint.encoding import copy_of
from dist_repro.data.reader import STATE_KEYS, Reader, ResumableLoader, reader_of
from dist_repro.errors import ReproError
from dist_repro.job import Scalar
from dist_repro.process.steps import Observer
from dist_repro.rng import global_generators, keras_seeds
from dist_repro.rng.generator_types import Kind
from dist_repro.state import hyperparameters, signatures
from dist_repro.state.aliases import Originals
from dist_repro.state.attributes import Attributes, Boundary, Changes
from dist_repro.state.hyperparameters import Override, Settings
from dist_repro.state.sorts import Sort, Sorter

K = TypeVar("K")


class Entry:
    """An object with `state_dict` and `load_state_dict`. Subclasses cover all other sorts."""

    #: Stored, so that a state never goes into another sort of object.
    kind = "object"
    #: False if loading copies into tensors that are already on their device.
    to_device = True
    #: Whether the state is a model's weights, which all ranks must start from alike.
    replicated = False
    #: Whether an optimizer in `state` is known to update it.
    optimized = False
    #: Whether each rank has a part of it in plain tensors, and writes those itself.
    sharded = False
    #: Whether the state reads the same right after loading.
    stable = True
    #: Whether runs with the same bits have the same state at the same step.
    comparable = True
    #: How many virtual ranks train the object, if any do.
    virtual_ranks: int | None = None
    #: Whether the user has said that it differs between ranks on purpose.
    per_rank = False
    #: Whether the script may make the ranks' weights equal during its first step, as Horovod's examples do.
    broadcast_later = False
    #: What follows the attributes that `state` leaves out.
    attributes: Attributes | None = None
    #: Cuts a saved tensor as the present one is sharded, where a run may resume on another mesh.
    placed_like: Callable[[object, object], object] | None = None

    def __init__(self, target: Any) -> None:
        self.target = target
        #: What the user passed, which may be a wrapper around the target.
        self.given = target

    def state(self) -> Any:
        return self.target.state_dict()

    def notes(self) -> object:
        """What an exact resume needs besides the state."""
        return None

    def roots(self) -> Mapping[str, object]:
        """The objects whose attributes training may change, each under the start of their paths."""
        return {"": self.target} if type(self) is Entry else {}

    def owners(self) -> Mapping[str, object]:
        """By path, the objects whose attributes are followed through a stand-in."""
        return {}

    def covered(self) -> Sequence[object]:
        """The objects whose weights are part of `state`."""
        return []

    def differences(self, notes: Any) -> list[str]:
        """How it still differs from the saved one after loading. Each text follows its name."""
        return []

    def replaceable(self) -> Mapping[str, object]:
        """By role, its parts that the script may replace between two loops. They are followed like variables."""
        return {}

    def follow_attributes(self, boundary: Boundary) -> None:
        if roots := self.roots():
            self.attributes = Attributes(roots, boundary)

    def follow_weights(self, earlier: Mapping[str, Entry]) -> None:
        """`earlier` has the models that are loaded before this one, with whose weights it may come to share memory."""

    def changed_attributes(self, *, by_hand: bool) -> Changes:
        """The attributes to save. `by_hand` says that the script itself has asked for the save, between two steps."""
        return self.attributes.changes() if self.attributes else Changes({}, [])

    def fingerprinted(self) -> object:
        """What the steps after a save record of the object. It must hold no clock reading."""
        return list(_arrays_in(self.state())) if self.comparable else None

    def is_meter(self) -> bool:
        return type(self) is Entry

    def is_model(self) -> bool:
        return self.replicated and not self.is_meter()

    def is_pinned(self) -> bool:
        """Whether we reduce its gradients, so that its replicas must be equal after every step."""
        return False

    def sample(self, *, anew: bool = False) -> object:
        """A copy of a few of its weights, cheap enough for every step. `anew` also finds tensors that were replaced."""
        return None

    def count_non_finite(self) -> int:
        """How many of its weights are NaN or infinite."""
        count = 0
        for array in filter(signatures.is_array, _arrays_in(self.state())):
            with suppress(RuntimeError, TypeError, ValueError):  # a sparse tensor, or an empty array
                # Its extremes are found without a copy, and are NaN if any value is.
                if "float" in str(array.dtype) and not -math.inf < array.min() <= array.max() < math.inf:
                    count += int((~(abs(array) < math.inf)).sum())
        return count

    def is_optimizer(self) -> bool:
        return "optimizer" in self.kind.lower()

    def settings(self) -> Settings:
        """The hyperparameters among its state."""
        return {}

    def overridden(self, found: list[Override], state: Any) -> list[Override]:
        """Those of the changed settings that are worth a warning, given the saved state."""
        return found

    def apply(self, override: Override) -> None:
        """After loading, put one of this launch's settings back."""
        raise NotImplementedError

    def facts(self) -> Mapping[str, Scalar]:
        """How the object is run, where that changes bits. A resume compares them."""
        return {}

    def weights(self) -> Mapping[str, object]:
        """The parts of a replicated state that must be equal on all ranks that have them, by shard. "" is the whole."""
        return {"": self.state()}

    def check(self, state: Any, *, exact: bool) -> None:
        """Raise `ReproError` if the state does not fit. All entries are checked before any is loaded."""

    def check_notes(self, notes: Any) -> None:
        """As `check`."""

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        self.target.load_state_dict(_placed(state, self.state(), self.placed_like) if self.placed_like else state)

    # For checkpoints of the user's own

    def is_saved_by_user(self) -> bool:
        """Whether every checkpoint holds it, as it does a model or an optimizer."""
        return self.is_model() or self.is_optimizer()

    def buffers(self) -> Mapping[str, object]:
        """By their keys in the state, the arrays that may differ between replicas."""
        return {}

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        """What each rank needs its own of, given the buffers that have been seen to differ."""
        return None

    def load_remainder(self, buffers: Mapping[str, Any], notes: Any) -> None:
        """The rest of the state has been loaded already."""
        if notes is not None:
            self.load(self.state(), notes, exact=True)


def _placed(saved: object, present: object, place: Callable[[object, object], object] | None) -> Any:
    """The saved value, with each tensor sharded as the present one is. The saved containers are changed in place."""
    if place is None:
        return saved
    if isinstance(saved, dict) and isinstance(present, dict):
        for key in saved.keys() & present.keys():
            saved[key] = _placed(saved[key], present[key], place)
    elif isinstance(saved, list) and isinstance(present, list):
        saved[: len(present)] = [_placed(*pair, place) for pair in zip(saved, present)]
    return place(saved, present)


def _arrays_in(value: object, depth: int = 3) -> Iterator[Any]:
    if isinstance(value, (dict, list, tuple)):
        if depth and len(value) <= signatures.MAX_ITEMS:
            for item in value.values() if isinstance(value, dict) else value:
                yield from _arrays_in(item, depth - 1)
    elif type(value) not in signatures.SCALARS and hasattr(value, "shape") and not isinstance(value, np.generic):
        yield value


class Adapter(Protocol):
    """A framework's objects."""

    def adapt(self, target: object) -> Entry | None: ...

    def prepare(self, entries: Mapping[str, Entry], *, pin: bool) -> Sequence[Observer]:
        """Make the framework's training exact, or warn where it will not be."""

    def check_iterable(self, iterable: object) -> None:
        """Warn if `run.steps` is given one of the framework's iterables that cannot be resumed."""


class Finder(Protocol):
    def find(self, objects: Sequence[object], known: Sequence[object]) -> Iterator[tuple[object, Callable[[], object]]]:
        """Those of the objects that have training state which `known` does not cover, each with a way to read it."""


ADAPTERS, FINDERS = frameworks.Slot[Adapter](), frameworks.Slot[Finder]()


def check_shapes(saved: Mapping[K, object], present: Mapping[K, object]) -> None:
    """Refuse arrays that loading would silently cast, broadcast or leave out."""

    def form(value: Any) -> str:
        return f"{value.dtype} {tuple(value.shape)}" if hasattr(value, "shape") else "not an array"

    problems = [f"{name} is only in the checkpoint" for name in saved if name not in present]
    for name, value in present.items():
        if name not in saved:
            problems.append(f"{name} is not in the checkpoint")
        elif value is not ... and form(saved[name]) != form(value):
            problems.append(f"{name} was {form(saved[name])} and is {form(value)}")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ReproError(f"{'; '.join(problems[:5])}{more}. Build it as the saved run did, or use a new directory.")


def only_a_snapshot(owner: str) -> str:
    return (
        f"is what {owner}.state_dict() returned, which a resume cannot load into the {owner}. Pass the {owner} "
        "itself. To store such a copy besides, put it inside a dict of your own, as in best={'copy': copy}."
    )


class _Container(Entry):
    """A dict or list of the user's own values, refilled in place."""

    def __init__(self, target: object) -> None:
        super().__init__(target)
        self.kind = "dict" if isinstance(target, dict) else "list"
        self._originals = Originals(target)

    def _items(self) -> list[tuple[object, object]]:
        """The items of a dict of counters or settings. A list or a long dict holds data."""
        return list(self.target.items()) if self.kind == "dict" and len(self.target) <= 1024 else []

    def state(self) -> object:
        return self.target

    def notes(self) -> object:
        return self._originals.remaining() or None

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        self._originals.restore(_placed(state, self.target, self.placed_like), notes or ())

    def settings(self) -> Settings:
        items = self._items()
        return {f"[{key!r}]": value for key, value in items if type(key) is str and hyperparameters.looks_typed(value)}

    def overridden(self, found: list[Override], state: Any) -> list[Override]:
        """Only the settings that training had left alone. A value that it has changed is a counter."""
        saved = {f"[{key!r}]": value for key, value in state.items()} if found else {}
        return [one for one in found if repr(saved.get(one.name)) == repr(one.then)]

    def apply(self, override: Override) -> None:
        self.target.update({key: override.now for key in self.target if f"[{key!r}]" == override.name})


class ArrayEntry(Entry):
    kind = "array"
    to_device = False

    def state(self) -> Any:
        return self.target

    def sample(self, *, anew: bool = False) -> object:
        return self.target.flat[:: self.target.size // 64 + 1]

    def check(self, state: object, *, exact: bool) -> None:
        check_shapes({"it": state}, {"it": self.state()})

    def load(self, state: object, notes: object, *, exact: bool) -> None:
        self.state()[...] = _placed(state, self.state(), self.placed_like)


class _Plain(Entry):
    """An object that has only its attributes, such as the state of a communication hook."""

    kind = "attributes"

    def state(self) -> dict[str, object]:
        return {}

    def roots(self) -> Mapping[str, object]:
        return {"": self.target}

    def load(self, state: object, notes: object, *, exact: bool) -> None:
        pass


class GeneratorEntry(Entry):
    def __init__(self, target: object, kind: Kind) -> None:
        super().__init__(target)
        self.kind = kind.name
        self._kind = kind

    def state(self) -> object:
        return self._kind.pack(self._kind.get(self.target))

    def load(self, state: object, notes: object, *, exact: bool) -> None:
        self._kind.set(self.target, self._kind.unpack(state))

    def fingerprinted(self) -> object:
        return self.state()

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        return "a generator"


class LoaderEntry(Entry):
    kind = "loader"
    stable = False  # an inexact resume moves it on purpose

    def __init__(self, target: ResumableLoader) -> None:
        super().__init__(target)
        self.comparable = self.reader.comparable
        self._before_fetch: Changes | None = None

    @property
    def reader(self) -> Reader:
        return reader_of(self.target)

    def notes(self) -> object:
        return self.reader.notes()

    def fingerprinted(self) -> object:
        return None

    def follow_attributes(self, boundary: Boundary) -> None:
        self.attributes = Attributes({**self.reader.user_objects(), "": self.target}, boundary, of_data=True)
        self.attributes.caches = self.reader.caches

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        reader = self.reader
        own_data = reader.sharding.spans_job and not reader.shares_dataset()
        own_order = reader.presharded and "order" in reader.notes()
        own_place = not reader.comparable and not reader.sharding.virtual
        return "a place in its own share of the data" if own_data or own_order or own_place else None

    def expect_save(self) -> None:
        """Copy the dataset's attributes, since the next step's batch is about to be fetched ahead of a save."""
        passes = self.reader.passes
        if self.attributes and not passes.unstepped_batches():
            changes = self.attributes.changes()
            self._before_fetch = changes._replace(values=copy_of(changes.values))

    def changed_attributes(self, *, by_hand: bool) -> Changes:
        before, self._before_fetch = self._before_fetch, None
        if before is not None and self.reader.passes.unstepped_batches():
            return before
        return super().changed_attributes(by_hand=by_hand)

    def check(self, state: Any, *, exact: bool) -> None:
        if exact:
            self.reader.check_state(state)

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        if exact:
            self.target.load_state_dict(state)
        else:
            self.reader.load_approximately(state, notes or {})
        if notes:
            self.reader.load_notes(notes, same_layout=state["layout"] == self.reader.layout())


def adapt(name: str, target: object) -> Entry:
    if isinstance(target, Entry):  # an integration's
        return target
    if isinstance(target, ResumableLoader):
        return LoaderEntry(target)
    if kind := global_generators.kind_of(target):
        return GeneratorEntry(target, kind)
    if isinstance(target, type):
        raise ReproError(f"state[{name!r}] is the class {target.__name__}. Pass an instance of it.")
    if not hasattr(type(target), "state_dict") and not isinstance(target, (dict, list)):
        _refuse_unsupported(name, target)
    try:
        return _entry_for(target)
    except ReproError as error:
        raise ReproError(f"state[{name!r}] {error}") from None


def _entry_for(target: object) -> Entry:
    for adapter in ADAPTERS.active():
        if entry := adapter.adapt(target):
            entry.given = target
            return entry
    if all(callable(getattr(target, method, None)) for method in ("state_dict", "load_state_dict")):
        return Entry(target)
    if isinstance(target, dict) and target.keys() >= STATE_KEYS:
        raise ReproError(only_a_snapshot("loader"))
    if isinstance(target, (dict, list)):
        return _Container(target)
    if isinstance(target, np.ndarray):
        return ArrayEntry(target)
    if classes.base_of(type(target)) in (object, types.SimpleNamespace) and Sorter().sort(target) is Sort.OBJECT:
        return _Plain(target)
    raise ReproError(
        f"is a {type(target).__name__}, which cannot be restored in place. Give it state_dict() and "
        "load_state_dict(), or keep plain values in a dict, as in counters={'best': 0.0}."
    )


def _refuse_unsupported(name: str, value: object) -> None:
    """Raise if a value in `state`, which has no `state_dict`, belongs to a framework that we do not support."""
    packages, backend = frameworks.packages_of(value), keras_seeds.backend()
    if frameworks.is_jax(value):
        raise ReproError(f"state[{name!r}] {frameworks.NO_JAX}")
    if "keras" in packages and backend == "torch":
        raise ReproError(
            f"state[{name!r}] is a Keras {type(value).__name__}. On Keras's torch backend only models and layers are "
            "supported. Train them with torch.optim and dist_repro.torch.DataLoader, or set KERAS_BACKEND=tensorflow."
        )
    if "keras" in packages and backend not in (None, "tensorflow"):
        raise ReproError(f"state[{name!r}]: Keras's {backend} backend is not supported. Set KERAS_BACKEND=tensorflow.")
