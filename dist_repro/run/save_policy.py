"""Decides when a save that has been asked for is made. It is pure, and docs/runs.md has its rules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from dist_repro.process.steps import Outcome, Step


class Save(NamedTuple):
    tags: tuple[str, ...] = ()
    #: Whether the process ends after it.
    stop: bool = False


class SavePolicy:
    def __init__(self, every: int | None = None) -> None:
        """`every` is a number of steps."""
        self._every = every
        self.reset()

    def reset(self) -> None:
        self.pending: Save | None = None
        self._deferred = False
        #: The tags of a save that was made inside the step in progress.
        self._inside: tuple[str, ...] | None = None

    def request(self, *, stop: bool = False) -> None:
        """Ask for a save at the next place from which a run can resume."""
        pending = self.pending or Save()
        self.pending = pending._replace(stop=stop or pending.stop)

    def saved_inside_step(self, tags: Iterable[str]) -> None:
        """Note a save inside a step, which is made again with these tags when the step ends."""
        self._inside = tuple(sorted(set(tags)))

    def after_step(self, step: Step) -> Save | None:
        """The save to make now."""
        inside, self._inside = self._inside, None
        if step.outcome is Outcome.RAISED:
            return None
        if self._every and step.steps_done % self._every == 0:
            self.request()
        if inside is not None and step.outcome is Outcome.FINISHED:
            self.pending = (self.pending or Save())._replace(tags=inside)
        if step.outcome is Outcome.LEFT or not step.may_save:
            return None
        # After an epoch's last batch, wait until the next step begins. The checkpoint then includes end-of-epoch code
        # such as `scheduler.step()`, and a resume never enters an epoch that has no batches left.
        self._deferred = self.pending is not None and (step.defers_save or (step.ends_pass and inside is None))
        return None if self._deferred else self.pending

    def deferred(self) -> Save | None:
        """The save to make as the next step begins."""
        return self.pending if self._deferred else None

    def saved(self, *, stopped: bool = False) -> None:
        """Note that a save was made. It meets any pending request, except that a request to stop needs `stopped`."""
        if stopped or not (self.pending and self.pending.stop):
            self.pending, self._deferred = None, False

    def defer(self, save: Save | None) -> None:
        """Ask for a save as the next step begins."""
        self.pending, self._deferred = save, save is not None
