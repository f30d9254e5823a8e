"""Counts steps, and tells observers of each. It needs no store, and draws and keys nothing itself."""

from __future__ import annotations

from collections.abc import Sequence

from dist_repro.data.inbox import Inbox
from dist_repro.errors import ReproError
from dist_repro.process import steps
from dist_repro.process.steps import Observer, Outcome, Step


class Stepper:
    """Observers nest like `with` blocks: the first in the list is told first before a step, and last after it."""

    def __init__(self, observers: Sequence[Observer] = (), inbox: Inbox | None = None) -> None:
        self.observers = list(observers)
        self.inbox = inbox or Inbox()
        self.steps_done = 0
        #: The step that ended last.
        self.last: Step | None = None

    @property
    def step(self) -> Step | None:
        """The step in progress."""
        return self.inbox.step

    def restart(self, steps_done: int) -> None:
        self.steps_done, self.last = steps_done, None

    def begin(self) -> Step:
        if self.step is not None:
            raise ReproError(
                "A step was begun inside another. Use either `with run.step():` or `run.steps(...)` "
                "around one update, not both."
            )
        step = Step(self.steps_done, failure=self.last.failure if self.last else None)
        self.inbox.step_began()
        for observer in self.observers:
            observer.before_step(step)
        self._enter(step)
        return step

    def end(self, outcome: Outcome, *, may_save: bool = True, defer_save: bool = False) -> None:
        """End the step in progress. See `Step.may_save` and `Step.defers_save` for the options."""
        step = self.step
        assert step is not None
        error = None
        if step.failure and (outcome is Outcome.RAISED or (outcome is Outcome.FINISHED and may_save)):
            error, step.failure.error = step.failure.error, None
        step.outcome = Outcome.RAISED if error else outcome
        step.may_save, step.defers_save = may_save, defer_save
        self._enter(None)
        self.steps_done, self.last = step.steps_done, step
        if step.outcome is Outcome.RAISED:
            self.inbox.interrupt()
        else:
            self.inbox.step_ended(step)
        step.paused_streams.clear()
        step.after_turn.clear()
        for observer in reversed(self.observers):
            observer.after_step(step)
        if error and outcome is Outcome.FINISHED:
            raise error

    def abandon(self) -> None:
        """End the step in progress, if there is one, as one that raised."""
        if self.step is not None:
            self.end(Outcome.RAISED)

    def _enter(self, step: Step | None) -> None:
        self.inbox.step = step
        steps.set_current(step)
