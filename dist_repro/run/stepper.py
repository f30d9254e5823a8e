"""Counts steps, and tells observers of each. It needs no store, and draws and keys nothing itself."""

from __future__ import annotations

from collections.abc import Sequence

from dist_repro.errors import ReproError
from dist_repro.process.steps import Observer, Outcome, Progress, Step


class Stepper:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        #: Those who are told before a step and after it, in that order.
        self.before: Sequence[Observer] = ()
        self.after: Sequence[Observer] = ()

    def restart(self, steps_done: int) -> None:
        self.progress.steps_done, self.progress.last = steps_done, None

    def begin(self, *, of_script: bool = False, in_steps_loop: bool = False) -> Step:
        progress = self.progress
        if progress.step is not None:
            raise ReproError(
                "A step was begun inside another. Use either `with run.step():` or `run.steps(...)` "
                "around one update, not both."
            )
        step = Step(
            progress.steps_done, of_script, in_steps_loop, failure=progress.last.failure if progress.last else None
        )
        for observer in self.before:
            observer.before_step(step)
        progress.step = step
        return step

    def end(self, outcome: Outcome, *, may_save: bool = True, defer_save: bool = False) -> None:
        """End the step in progress. See `Step.may_save` and `Step.defers_save` for the options."""
        progress, step = self.progress, self.progress.step
        assert step is not None
        error = None
        if step.failure and (outcome is Outcome.RAISED or (outcome is Outcome.FINISHED and may_save)):
            error, step.failure.error = step.failure.error, None
        step.outcome = Outcome.RAISED if error else outcome
        step.may_save, step.defers_save = may_save, defer_save
        step.paused_streams.clear()
        step.after_turn.clear()
        progress.steps_done, progress.step, progress.last = step.steps_done, None, step
        for observer in self.after:
            observer.after_step(step)
        if error and outcome is Outcome.FINISHED:
            raise error
