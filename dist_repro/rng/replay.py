"""Repeats a function's draws when it is called a second time, as activation checkpointing does."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Callable, Protocol, TypeVar

from dist_repro.rng import global_generators
from dist_repro.rng.global_generators import counters

T = TypeVar("T")


class Holder(Protocol):
    def generators(self) -> Iterable[object]:
        """The generator objects that a checkpoint would save."""


#: The state of each live run.
holders: weakref.WeakSet[Holder] = weakref.WeakSet()


class _States:
    def __init__(self, without: str) -> None:
        libraries = [library for library in global_generators.keyables() if without != library.NAME]
        self._libraries = [(library, library.capture(None)) for library in libraries]
        held = [(global_generators.kind_of(one), one) for holder in list(holders) for one in holder.generators()]
        self._held = [(kind, one, kind.get(one)) for kind, one in held if kind]
        self._counters = counters.step, counters.entries.copy()

    def restore(self) -> None:
        for kind, generator, state in self._held:
            kind.set(generator, state)
        for library, state in self._libraries:
            library.restore(state)
        counters.step, counters.entries = self._counters[0], self._counters[1].copy()


def from_here(function: Callable[..., T], *, without: str) -> Callable[..., T]:
    """A function that draws what this one would draw now, and then leaves the generators as it found them.

    `without` names the framework, which replays its own global generators.
    """
    now = _States(without)

    def replay(*args: object, **kwargs: object) -> T:
        outer = _States(without)
        now.restore()
        try:
            return function(*args, **kwargs)
        finally:
            outer.restore()

    return replay
