"""Finds objects that training changes, but that neither `state` nor the loop's saved variables hold."""

from __future__ import annotations

import functools
import gc
from collections.abc import Container, Iterator
from typing import Callable, NamedTuple

from dist_repro import objects
from dist_repro.rng import dataset_generators, global_generators
from dist_repro.rng.streams import isolate_rng
from dist_repro.state.entries import FINDERS
from dist_repro.state.registry import Registry
from dist_repro.trace import fingerprints
from dist_repro.verify.inside.variables import live


class _Suspect(NamedTuple):
    name: str
    read: Callable[[], object]


def _names(variables: dict[str, object]) -> dict[int, str]:
    """By id, the names of the variables and of their attributes."""
    names = {}
    for name, value in variables.items():
        names.update({id(item): f"{name}.{key}" for key, item in objects.attributes_of(value).items()})
    return {**names, **{id(value): name for name, value in variables.items()}}


def _suspects(registry: Registry, followed: Container[int]) -> Iterator[_Suspect]:
    variables = {one.name: one.value for one in live()}
    names = _names(variables)
    targets = {name: entry.target for name, entry in registry.all_entries().items()}
    known = [*targets.values(), *(part for e in registry.entries.values() if e.sharded for part in e.covered())]
    for finder in FINDERS.active():
        for found, read in finder.find(gc.get_objects(), known):
            label = type(found).__name__
            if id(found) not in followed:
                yield _Suspect(f"{names[id(found)]} ({label})" if id(found) in names else f"a {label}", read)
    # A generator that a model or an object of the user's holds is saved with its attributes.
    covered = {id(target) for target in targets.values()}
    custom = {n: t for n, t in targets.items() if n in registry.entries and registry.entries[n].roots()}
    covered.update(id(found.generator) for found in dataset_generators.find(**custom))
    for path, kind, generator in dataset_generators.find(**variables):
        if id(generator) not in covered and id(generator) not in followed:
            yield _Suspect(f"{path} ({kind.name})", functools.partial(kind.get, generator))


def _fingerprint(suspect: _Suspect) -> str:
    """A hash of the object's state. "" if it cannot be read now, as with an unconsolidated ZeroRedundancyOptimizer."""
    try:
        return fingerprints.of(suspect.read()).result()
    except (RuntimeError, AssertionError):
        return ""


class Watch:
    """Notices which of the objects outside `state` change. Make it as the first step begins."""

    def __init__(self, registry: Registry, followed: Container[int]) -> None:
        """`followed` has the ids of the objects that are saved with the script's variables."""
        self._unchanged = list(_suspects(registry, followed))
        self._before = self._read()
        self._changed: list[str] = []

    def _read(self) -> list[str]:
        with isolate_rng():
            # One fixed key makes the global generators, which are saved anyway, look unchanged.
            global_generators.rekey(bytes(32), global_generators.HOST)
            return list(map(_fingerprint, self._unchanged))

    def changed(self) -> list[str]:
        states = list(zip(self._unchanged, self._before, self._read()))
        self._changed += [suspect.name for suspect, before, now in states if before != now]
        self._unchanged = [suspect for suspect, before, now in states if before == now]
        self._before = [before for _, before, now in states if before == now]
        return self._changed
