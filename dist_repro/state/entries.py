"""How each sort of object in `state` is read and written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from dist_repro import frameworks
from dist_repro.data.reader import STATE_KEYS, Reader
from dist_repro.data.resumable import ResumableLoader, reader_of
from dist_repro.errors import ReproError
from dist_repro.process.steps import Observer
from dist_repro.rng import global_generators
from dist_repro.rng.generator_types import Kind
from dist_repro.state.aliases import Originals


class Entry:
    """An object with `state_dict` and `load_state_dict`. Subclasses cover all other sorts."""

    #: Stored, so that a state never goes into another sort of object.
    kind = "object"
    #: False if loading copies into tensors that are already on their device.
    to_device = True
    #: Whether the state is a model's weights, which all ranks must start from alike.
    replicated = False
    #: Whether the state reads the same right after loading.
    stable = True
    #: Whether runs with the same bits have the same state at the same step.
    comparable = True
    #: How many virtual ranks train the object, if any do.
    virtual_ranks: int | None = None

    def __init__(self, target: Any) -> None:
        self.target = target
        #: What the user passed, which may be a wrapper around the target.
        self.given = target

    def state(self) -> Any:
        return self.target.state_dict()

    def notes(self) -> Any:
        """What an exact resume needs besides the state."""
        return None

    def facts(self) -> Mapping[str, Any]:
        """How the object is run, where that changes bits. A resume warns of differences."""
        return {}

    def weights(self) -> Mapping[str, Any]:
        """The parts of a replicated state that must be equal on all ranks that have them, by shard. "" is the whole."""
        return {"": self.state()}

    def check(self, state: Any, *, exact: bool) -> None:
        """Raise `ReproError` if the state does not fit. All entries are checked before any is loaded."""

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        self.target.load_state_dict(state)


class Adapter(Protocol):
    """A framework's objects."""

    def adapt(self, target: Any) -> Entry | None: ...

    def prepare(self, entries: Mapping[str, Entry], *, pin: bool) -> Sequence[Observer]:
        """Make the framework's training exact, or warn where it will not be."""

    def check_iterable(self, iterable: Any) -> None:
        """Warn if `run.steps` is given one of the framework's iterables that cannot be resumed."""


def check_shapes(saved: Mapping[Any, Any], present: Mapping[Any, Any]) -> None:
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

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.kind = "dict" if isinstance(target, dict) else "list"
        self._originals = Originals(target)

    def state(self) -> Any:
        return self.target

    def notes(self) -> Any:
        return self._originals.remaining() or None

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        self._originals.restore(state, notes or ())


class ArrayEntry(Entry):
    kind = "array"
    to_device = False

    def state(self) -> Any:
        return self.target

    def check(self, state: Any, *, exact: bool) -> None:
        check_shapes({"it": state}, {"it": self.state()})

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        self.state()[...] = state


class GeneratorEntry(Entry):
    def __init__(self, target: Any, kind: Kind) -> None:
        super().__init__(target)
        self.kind = kind.name
        self._kind = kind

    def state(self) -> Any:
        return self._kind.pack(self._kind.get(self.target))

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        self._kind.set(self.target, self._kind.unpack(state))


class LoaderEntry(Entry):
    kind = "loader"
    stable = False  # an inexact resume moves it on purpose

    def __init__(self, target: ResumableLoader) -> None:
        super().__init__(target)
        self.comparable = self.reader.comparable

    @property
    def reader(self) -> Reader:
        return reader_of(self.target)

    def check(self, state: Any, *, exact: bool) -> None:
        if exact:
            self.reader.check_state(state)

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        if exact:
            self.target.load_state_dict(state)
        else:
            self.reader.load_approximately(state)


def adapt(name: str, target: Any) -> Entry:
    if isinstance(target, ResumableLoader):
        return LoaderEntry(target)
    if kind := global_generators.kind_of(target):
        return GeneratorEntry(target, kind)
    if isinstance(target, type):
        raise ReproError(f"state[{name!r}] is the class {target.__name__}. Pass an instance of it.")
    for framework in frameworks.active():
        try:
            if entry := framework.state.adapt(target):
                entry.given = target
                return entry
        except ReproError as error:
            raise ReproError(f"state[{name!r}] {error}") from None
    if all(callable(getattr(target, method, None)) for method in ("state_dict", "load_state_dict")):
        return Entry(target)
    if isinstance(target, dict) and target.keys() >= STATE_KEYS:
        raise ReproError(f"state[{name!r}] {only_a_snapshot('loader')}")
    if isinstance(target, (dict, list)):
        return _Container(target)
    if isinstance(target, np.ndarray):
        return ArrayEntry(target)
    raise ReproError(
        f"state[{name!r}] is a {type(target).__name__}, which cannot be restored in place. Give it "
        "state_dict() and load_state_dict(), or keep plain values in a dict, as in counters={'best': 0.0}."
    )
