"""Decides whether training may go on from a save that is made at a moment of the script's choosing.

A step that raises inside `with run.step():` is not counted, and `run.save()` then refuses. `run.steps` counts the step,
as it does after a `break`. There `run.save()` refuses while the exception is being handled, since other ranks may have
had none, and after it has reached a notebook's prompt.
"""

from __future__ import annotations

import sys
from typing import NamedTuple

from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.data.inbox import Inbox
from dist_repro.errors import ReproError
from dist_repro.process.steps import Exit, Observer, Outcome, Step
from dist_repro.run.loop_place import LoopPlace
from dist_repro.state.registry import Registry

_HALF_DONE = (
    "The last step was interrupted by an exception, so the state may be half updated, and saving it would make a "
    "resume wrong. Resume from the last checkpoint instead."
)


class Doubt(NamedTuple):
    #: See `Manifest.doubt`.
    reason: str
    #: Whether it ends if the script takes another step from this very state.
    may_pass: bool


def _errors() -> tuple[object, object]:
    """The exception being handled, and the last one that reached a prompt or a notebook."""
    return sys.exc_info()[1], vars(sys).get("last_value")


class Doubts(Observer):
    def __init__(self, inbox: Inbox, place: LoopPlace) -> None:
        self._inbox, self._progress, self._place = inbox, inbox.progress, place
        self.clear()

    def clear(self) -> None:
        self._old_errors = _errors()
        #: Whether a signal has ended the script between two steps.
        self.gap_cut_short = False

    def before_step(self, step: Step) -> None:
        self.clear()

    def failing(self) -> bool:
        """Whether an exception has been raised since the last step began. Other ranks may have had none."""
        return any(not (isinstance(error, SystemExit) and not error.code) for error in self._new_errors())

    def _new_errors(self) -> list[object]:
        return [error for error, old in zip(_errors(), self._old_errors) if error is not None and error is not old]

    def step_has_failed(self) -> bool:
        """Whether the last step is known to have been ended by an exception."""
        last = self._progress.last
        if last is None:
            return False
        return last.outcome is Outcome.RAISED or (last.outcome is Outcome.LEFT and bool(self._new_errors()))

    def refuse_failed_step(self, *, even_if_caught: bool = False) -> None:
        """For a save that the script asks for between steps."""
        last = self._progress.last
        caught = last is not None and last.exit is Exit.EXCEPTION
        if self._new_errors():
            self._inbox.interrupt()
        if self.step_has_failed() or (caught and even_if_caught):
            raise ReproError(_HALF_DONE)

    def between_steps(self, *, asked: bool) -> Doubt | None:
        """Why a resume from here might not be the unbroken run, swapped weights aside.

        A `break` ends the epoch. A script that has `asked` for a save after one is taken at its word.
        """
        last = self._progress.last
        if last is None:
            return None
        if not last.may_save:  # gradients may be accumulating where we cannot see them
            return Doubt(manifests.CUT_SHORT, may_pass=False)
        if self.gap_cut_short:
            return Doubt(manifests.BETWEEN_STEPS, may_pass=False)
        if last.exit is not None and (last.exit is not Exit.BREAK or self._place.missing_work(last)):
            return Doubt(manifests.CUT_SHORT, may_pass=True)
        interrupted = any(passes.left_by_exception() for passes in self._inbox.own)
        if interrupted or (not asked and (self._place.left_epoch() or self._place.left_undone())):
            return Doubt(manifests.LEFT_EPOCH, may_pass=True)
        return None

    def was_left_on_purpose(self, step: Step) -> bool:
        """Whether the script has left a step by `break` or `sys.exit`, after doing its usual work."""
        return step.exit in (Exit.BREAK, Exit.SYSTEM_EXIT) and not self._place.missing_work(step)


def _digest(samples: list[object]) -> str:
    """It is the same wherever the samples are, since a script may move its model to the CPU before it saves."""
    encoder = Encoder(with_secrets=True)
    encoder.encode(samples, "weights")
    return " ".join(encoder.blobs)


class SwappedWeights:
    """Tells whether the weights are still those that the last step left, or an average has been swapped in.

    Hashing them after each step would cost too much, and a write through `.data` advances no counter. So a few values
    of each tensor stand for it.
    """

    def __init__(self, registry: Registry) -> None:
        self._entries = registry.trained()
        self._trained: list[object] = []

    def mark(self) -> None:
        """Take the present weights for the ones that training goes on from."""
        self._trained = [entry.sample() for entry in self._entries]

    def reading(self) -> str:
        """A value that changes with the weights."""
        return _digest([entry.sample(anew=True) for entry in self._entries])

    def are_swapped(self, reading: str) -> bool:
        return reading != _digest(self._trained)
