"""What a run remembers of the script's variables from one save to the next."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from dist_repro.errors import ReproError
from dist_repro.state import clocks, entries
from dist_repro.state.changes import Change, below, paths
from dist_repro.state.entries import Entry
from dist_repro.state.known import Known
from dist_repro.state.registry import Registry
from dist_repro.state.sorts import Sort, Sorter


@dataclass
class Seen:
    """A value as it was at one time. It does not keep the value alive."""

    sort: Sort
    signature: object = None
    #: Of a container or an object.
    parts: dict[Any, Seen] | None = None
    #: Of a container of the user's own class: its attributes.
    fields: dict[str, Seen] | None = None
    #: Of an array: which one it was.
    reference: weakref.ref[Any] | None = None
    identity: int = 0
    #: The path at which the same object had been met before.
    alias: str | None = None
    #: Of a dataset, a loader or the like: how it was built.
    recipe: list[str] | None = None


#: By id, each object that a search has met, with its first path. The objects are held, so that no id is used twice.
Met = dict[int, tuple[str, Seen, object]]


class Variables:
    """What a run knows of the script's variables. Each goes by a label, such as `train:best`."""

    def __init__(self, registry: Registry, exempt: Collection[str]) -> None:
        self.registry, self.exempt, self.sorter = registry, frozenset(exempt), Sorter()
        #: Each as training began.
        self.first: dict[str, Seen] = {}
        #: The ids of all objects in those.
        self.identities: set[int] = set()
        #: The paths that have been seen to change, in any launch, each with whether an array there was replaced.
        self.changed: dict[str, bool] = {}
        #: By their owner's path, the names of the attributes among them.
        self.changed_attributes: dict[str, set[str]] = {}
        #: The names that the top of the loop changes. It had done so once already when they were first seen.
        self.set_early: set[str] = set()
        #: The names that the script sets from a clock.
        self.timed: set[str] = set()
        self._entries: dict[int, Entry | None] = {}
        #: By path, the models, variables and the like that the last search has met.
        self.holders: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()

    def follows(self, owner: str, name: str, value: object, timed: Collection[str]) -> bool:
        """Whether a variable or an attribute is training's, and not the launch's."""
        dotted = f"{owner.partition(':')[2] or owner}.{name}"
        is_exempt = name in self.exempt or dotted in self.exempt
        return not is_exempt and not clocks.is_clock_reading(value, timed=name in timed)

    def entry_for(self, value: object, known: Known) -> Entry | None:
        """None for a wrapper around a model in `state`, and for an object that could not be in `state`."""
        entry = self._entries.get(id(value))
        if entry is None or entry.given is not value:
            try:
                entry = entries.adapt("", value)
            except ReproError:
                return None
            covered = entry.covered() or [entry.target]
            if all(known.name_of(part, Sort.STATEFUL) for part in covered):
                return None
            entry.follow_weights({name: one for name, one in self.registry.entries.items() if one.is_model()})
            boundary = known.boundary()
            boundary.covered.update(map(id, covered))
            entry.follow_attributes(boundary)
            self._entries[id(value)] = entry
        return entry

    def add_first(self, met: Met, found: Mapping[str, Seen]) -> None:
        self.first.update(found)
        self.identities.update(met)

    def note_results(self, where: str, seen: Seen) -> None:
        """Have the arrays and floats in a value saved, even if they never change. Its other parts are options."""
        is_float = seen.sort is Sort.VALUE and issubclass(cast(Any, seen.signature)[0], (float, np.floating))
        if is_float or seen.sort in (Sort.ARRAY, Sort.LEAF, Sort.STATEFUL):
            self.changed.setdefault(where, False)
        for key, part in (seen.parts or {}).items() if seen.alias is None else ():
            self.note_results(below(where, key, seen.sort), part)

    def forget_all_but(self, met: Met) -> None:
        """Let go of the objects that the script no longer holds."""
        self._entries = {key: entry for key, entry in self._entries.items() if key in met}
        self.holders.clear()
        for where, seen, value in met.values():
            if seen.sort in (Sort.LEAF, Sort.STATEFUL) and type(value).__weakrefoffset__:
                self.holders[where] = value

    def note(self, changes: Mapping[str, Change]) -> None:
        """From now on these are saved, even if they return to their first values."""
        for where, change in changes.items():
            for path, is_replaced in paths(where, change):
                self.changed[path] = is_replaced
                if "." in path and not path.endswith("]"):
                    owner, name = path.rsplit(".", 1)
                    self.changed_attributes.setdefault(owner, set()).add(name)
