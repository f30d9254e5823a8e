"""Follows what no checkpoint can put back, so that a resume can make up for it, or notice that it differs."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

from dist_repro.process import steps
from dist_repro.process.steps import Observer


class Watched(Protocol):
    """A run."""

    def is_on_the_way(self) -> bool: ...

    def holders(self) -> Mapping[str, object]: ...

    def report(self, problem: str, *, is_in_step: bool) -> None: ...


class Watcher(Observer):
    #: What it has seen is saved under this.
    name: str
    run: weakref.ref[Watched] | None = None

    def capture(self) -> object:
        """What it has seen, or None."""
        raise NotImplementedError

    def load(self, saved: Any) -> None:
        raise NotImplementedError

    def is_on_the_way(self) -> bool:
        """Whether a resumed script has yet to come back to its save. What it does until then is undone."""
        run = self.run() if self.run else None
        return run is not None and run.is_on_the_way()

    def holders(self) -> Mapping[str, object]:
        """By path, the objects with state that the script's variables led to at the last look."""
        run = self.run() if self.run else None
        return run.holders() if run else {}

    def report(self, problem: str, *, is_in_step: bool = False) -> None:
        """Say how the resumed script differs from the saved one. It may raise."""
        if run := self.run() if self.run else None:
            run.report(problem, is_in_step=is_in_step or steps.current() is not None)
