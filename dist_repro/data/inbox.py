"""Brings loaders' batches to the steps that use them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import TypeVar

from dist_repro.data.passes import Passes, consumers, fetching, unclaimed
from dist_repro.process.steps import Observer, Outcome, Progress, Step

T = TypeVar("T")


class Inbox(Observer):
    """One run's loaders: those in its `state`, and those in nobody's that its steps read."""

    def __init__(self, progress: Progress, own: Iterable[Passes], *, traced: bool) -> None:
        self.progress, self.traced, self.thread = progress, traced, threading.get_ident()
        self.own = list(dict.fromkeys(own))
        #: Other loaders whose batches are for the coming step, and all such loaders so far.
        self._others: list[Passes] = []
        self.all_others: weakref.WeakSet[Passes] = weakref.WeakSet()
        self.awaits_first_step = False
        #: The loaders in `state` whose batches the last step used, and whether it had a batch of any loader.
        self.used: list[Passes] = []
        self.had_batch = False
        #: The other loaders that had handed out a batch for the last step.
        self.last_others: weakref.WeakSet[Passes] = weakref.WeakSet()
        consumers.add(self)

    def adopt_loaders(self) -> None:
        for passes in self.own:
            passes.adopt(self)

    def fetch(self, items: Iterator[T]) -> T:
        """Return the next item of a `run.steps` loop. Any batch that is read for it is for this run."""
        fetching.append(self)
        try:
            return next(items)
        finally:
            fetching.pop()

    def receive(self, passes: Passes) -> None:
        if passes not in self.own and passes not in self._others:
            self._others.append(passes)
            self.all_others.add(passes)

    def loaders(self) -> list[Passes]:
        """Return all that may have a batch for the coming step."""
        while unclaimed:
            self.receive(unclaimed.pop())
        return self.own + self._others

    def has_batch(self) -> bool:
        """Whether a loader has handed out a batch that no step has used yet."""
        return any(passes.unstepped_batches() for passes in self.loaders())

    def before_step(self, step: Step) -> None:
        for passes in self.loaders():
            passes.claim_batch_in_hand()

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            self.interrupt()
            return
        used = [passes for passes in self.loaders() if passes.step_ended(step)]
        self.used, self.had_batch = [passes for passes in used if passes in self.own], bool(used)
        if self._others or self.last_others:
            self.last_others, self._others = weakref.WeakSet(self._others), []
        self.awaits_first_step = False

    def interrupt(self) -> None:
        """Keep the loaders' positions, because an exception is ending the loop."""
        for passes in self.own:
            passes.interrupt()

    def count_passes(self) -> None:
        """Settle the passes that no step has used, since the positions are about to be saved."""
        for passes in self.own:
            passes.count_passes()
