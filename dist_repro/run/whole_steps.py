"""Refuses a save between steps when the last one may be half done."""

from __future__ import annotations

import sys

from dist_repro.errors import Once, ReproError
from dist_repro.process.steps import Outcome, Step
from dist_repro.run.stepper import Stepper


def _errors() -> tuple[object, object]:
    """The exception being handled, and the last one that reached a prompt or a notebook."""
    return sys.exc_info()[1], getattr(sys, "last_value", None)


class WholeSteps:
    def __init__(self) -> None:
        self._old_errors, self._once = _errors(), Once()

    def step_began(self) -> None:
        self._old_errors = _errors()

    def _failing(self) -> bool:
        """Whether an exception has been raised since the last step began."""
        return any(error is not None and error is not old for error, old in zip(_errors(), self._old_errors))

    def may_be_half_done(self, last: Step) -> bool:
        return last.outcome is Outcome.RAISED or (last.outcome is Outcome.LEFT and self._failing())

    def check(self, stepper: Stepper, call: str) -> None:
        if self._failing():
            stepper.inbox.interrupt()
        if stepper.last is not None and self.may_be_half_done(stepper.last):
            raise ReproError(
                "The last step was interrupted by an exception, so the state may be half updated, and "
                "saving it would make a resume wrong. Resume from the last checkpoint instead."
            )
        if stepper.last is not None and not stepper.last.may_save:
            self._once.warn(
                f"{call} follows a step(save=False). Gradients that are accumulating anywhere but in a torch "
                "model's .grad are lost on resume. Save after the step that updates the weights."
            )
