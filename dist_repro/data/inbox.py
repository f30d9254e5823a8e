"""Brings loaders' batches to the steps that use them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from dist_repro.errors import Once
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


def is_fetching() -> bool:
    return _fetching is not None


class Inbox:
    """One stepper's loaders: those in its `state`, and those in nobody's that its steps read."""

    def __init__(self, positions: Iterable[Position] = (), *, traced: bool = False) -> None:
        self.traced = traced
        self.thread = threading.get_ident()
        #: The stepper's step in progress.
        self.step: Step | None = None
        self.own = list(dict.fromkeys(positions))
        #: Other loaders whose batches are for the coming step, and all such loaders so far.
        self._others: list[Position] = []
        self._ever_read: weakref.WeakSet[Position] = weakref.WeakSet()
        #: Of those, each shuffled pass that steps have begun: by name, epoch and first batch, its loader.
        self._first_batches: dict[tuple[str, int, str], weakref.ref[Position]] = {}
        #: Whether `run.resume()` has been called, and no step has been taken since.
        self.awaits_first_step = False
        #: The loaders in `state` whose batches the last step used.
        self.used: list[Position] = []
        self._once = Once()
        live.add(self)

    def adopt_loaders(self) -> None:
        for position in self.own:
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
        if position not in self.own and position not in self._others:
            self._others.append(position)
            self._ever_read.add(position)

    def _positions(self) -> list[Position]:
        while _unowned:
            self.receive(_unowned.pop())
        return self.own + self._others

    def has_batch(self) -> bool:
        """Whether a loader has handed out a batch that no step has used yet."""
        return any(position.unstepped_batches() for position in self._positions())

    def step_began(self) -> None:
        for position in self._positions():
            position.step_began()

    def step_ended(self, step: Step) -> None:
        positions = self._positions()
        others, self._others = self._others, []
        self.awaits_first_step = False
        used = [position for position in positions if position.step_ended(step)]
        self.used = [position for position in used if position in self.own]
        for position in positions:
            position.misuse.step_ended(had_batch=bool(used))
        for position in others:
            if position.misuse.shuffled and position.training and position.taken == 1:
                self._check_rebuilt(position, step)

    def _check_rebuilt(self, position: Position, step: Step) -> None:
        content = "".join(fingerprint.result() for batch in step.batches for fingerprint in batch.values())
        first = self._first_batches.setdefault((position.name, position.epoch, content), weakref.ref(position))
        if first() is not position:
            self._once.warn(
                f"Loader {position.name!r} has been built again, and has started over at epoch {position.epoch}, so it "
                "repeats its order and augmentation. Build it once and put it in `state`, or call set_epoch(epoch).",
                about="rebuilt",
            )

    def interrupt(self) -> None:
        """An exception is ending the loop."""
        for position in self.own:
            position.interrupt()

    def before_save(self, once: Once) -> None:
        """Tell of misuses, and settle the passes that no step has used."""
        for message in self.misuses():
            once.warn(message)
        for position in self.own:
            position.count_passes()

    def misuses(self) -> Iterator[str]:
        """The ways of reading data, seen so far, that would make a resume repeat or skip batches."""
        for position in self._ever_read:
            if position.training and position.misuse.ever_trained:
                yield (
                    f"Steps are reading loader {position.name!r}, which is not in `state`, so a resume would "
                    "start it again from the beginning. Add it: Run(path, dict(..., loader=loader))."
                )
        if any(position.misuse.ever_trained for position in self.own):
            return
        for position in self.own:
            if position.misuse.resumed_passes_dropped > 1 and self.awaits_first_step:
                yield (
                    f"Each pass over loader {position.name!r} since the resume was left before any step, so the run is "
                    "stuck in its resumed epoch. Limit an epoch with `run.steps(itertools.islice(loader, limit))`."
                )
            was_read = position.unstepped_batches() > 1 or position.misuse.ever_exhausted
            if was_read and position.misuse.shuffled and not position.training:
                yield (
                    f"Loader {position.name!r} was read, but not batch by batch between steps, so a resume "
                    "would repeat or skip data. Loop with `for batch in run.steps(loader)`."
                )
