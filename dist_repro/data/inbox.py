"""Brings loaders' batches to the steps that use them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from dist_repro.process.steps import Step

if TYPE_CHECKING:
    from dist_repro.data.position import Position

T = TypeVar("T")

#: A loader that is in no run's `state` asks all inboxes whether to fingerprint its batches.
live: weakref.WeakSet[Inbox] = weakref.WeakSet()
#: Such loaders, when they have handed out a batch. The next step of any run takes it.
_unowned: weakref.WeakSet[Position] = weakref.WeakSet()
#: The inbox whose `run.steps` loop is fetching an item.
_fetching: Inbox | None = None


def report(position: Position, *, owned: bool) -> None:
    """A loader has handed out a batch."""
    if _fetching is not None:
        _fetching.receive(position)
    elif not owned:
        _unowned.add(position)


class Inbox:
    """One stepper's loaders: those in its `state`, and those in nobody's that its steps read."""

    def __init__(self, positions: Iterable[Position] = (), *, traced: bool = False) -> None:
        self.traced = traced
        self.thread = threading.get_ident()
        #: The stepper's step in progress.
        self.step: Step | None = None
        self._own = list(dict.fromkeys(positions))
        #: Other loaders whose batches are for the coming step, and all such loaders so far.
        self._others: list[Position] = []
        self._ever_read: weakref.WeakSet[Position] = weakref.WeakSet()
        live.add(self)

    def adopt_loaders(self) -> None:
        for position in self._own:
            position.adopt(self)

    def fetch(self, items: Iterator[T]) -> T:
        """The next item of a `run.steps` loop. Any batch that is read for it is for this stepper."""
        global _fetching
        outer, _fetching = _fetching, self
        try:
            return next(items)
        finally:
            _fetching = outer

    def receive(self, position: Position) -> None:
        if position not in self._own and position not in self._others:
            self._others.append(position)
            self._ever_read.add(position)

    def _positions(self) -> list[Position]:
        while _unowned:
            self.receive(_unowned.pop())
        return self._own + self._others

    def has_batch(self) -> bool:
        """Whether a loader has handed out a batch that no step has used yet."""
        return any(position.unstepped_batches() for position in self._positions())

    def step_began(self) -> None:
        for position in self._positions():
            position.step_began()

    def step_ended(self, step: Step) -> None:
        positions, self._others = self._positions(), []
        for position in positions:
            position.step_ended(step)

    def misuses(self) -> Iterator[str]:
        """The ways of reading data, seen so far, that would make a resume repeat or skip batches."""
        for position in self._ever_read:
            if position.training and position.misuse.ever_trained:
                yield (
                    f"Steps are reading loader {position.name!r}, which is not in `state`, so a resume would "
                    "start it again from the beginning. Add it: Run(path, dict(..., loader=loader))."
                )
        if any(position.misuse.ever_trained for position in self._own):
            return
        for position in self._own:
            was_read = position.unstepped_batches() > 1 or position.misuse.ever_exhausted
            if was_read and position.misuse.shuffled and not position.training:
                yield (
                    f"Loader {position.name!r} was read, but not batch by batch between steps, so a resume "
                    "would repeat or skip data. Loop with `for batch in run.steps(loader)`."
                )
