"""Starts a `Run`, and makes the saves that its policy or its user asks for."""

from __future__ import annotations

import logging
import sys
import weakref
from collections.abc import Sequence

from dist_repro.errors import Once, ReproError
from dist_repro.job import current
from dist_repro.process import signals
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run.checkpointer import Checkpointer
from dist_repro.run.parts import Parts
from dist_repro.run.preemption import Preemption
from dist_repro.run.save_policy import Save
from dist_repro.run.tracer import Moment

logger = logging.getLogger("dist_repro")


def _errors() -> tuple[object, object]:
    """The exception being handled, and the last one that reached a prompt or a notebook."""
    return sys.exc_info()[1], getattr(sys, "last_value", None)


class Saver(Observer):
    """All that it does is collective."""

    def __init__(self, parts: Parts, checkpointer: Checkpointer, preemption: Preemption, *, background: bool) -> None:
        # The parts hold this observer. A cycle would keep the lock and the signal handlers after the run is dropped.
        self._parts: Parts = weakref.proxy(parts)
        self._checkpointer, self._preemption, self._background = checkpointer, preemption, background
        self._started = False
        self._old_errors = _errors()
        self._once = Once()

    def start(self, call: str, steps_done: int, *, repeats: bool) -> None:
        """`repeats` says that the steps from here on should equal any earlier record of them."""
        self._parts.stepper.restart(steps_done)
        self._parts.policy.reset()
        self._parts.tracer.start(call, steps_done, repeats=repeats)
        self._preemption.start(call, steps_done)
        self._started, self._old_errors, self._once = True, _errors(), Once()

    def forget_start(self) -> None:
        """If a resume fails, no step may follow as though it had not been tried."""
        self._started = False

    def _require_start(self, call: str) -> None:
        if current() is not self._parts.job and current() != self._parts.job:
            raise ReproError("dist_repro.init() has changed the seed since this Run was made. Make a new Run.")
        if not self._started:
            self._checkpointer.start_fresh(call)
            self.start(call, self._parts.stepper.steps_done, repeats=False)

    def before_step(self, step: Step) -> None:
        self._require_start("run.step()")
        if save := self._parts.policy.deferred():
            self._make(save, Moment.BEFORE)
        self._old_errors = _errors()

    def after_step(self, step: Step) -> None:
        if save := self._parts.policy.after_step(step):
            self._make(save, Moment.AFTER)

    def save_now(self, tags: Sequence[str], *, background: bool) -> int:
        """For `run.save`. Returns the step under which the checkpoint is stored."""
        self._require_start("run.save()")
        stepper = self._parts.stepper
        if stepper.step is not None:
            all_tags = self._parts.policy.saved_inside_step(tags)
            self._checkpointer.save(stepper.steps_done + 1, list(all_tags), inside_step=True)
            return stepper.steps_done + 1
        if stepper.last is not None:
            self._check_whole(stepper.last)
        self._save(tags, Moment.BY_HAND, background=background)
        return stepper.steps_done

    def _check_whole(self, last: Step) -> None:
        failing = any(error is not None and error is not old for error, old in zip(_errors(), self._old_errors))
        if last.outcome is Outcome.RAISED or (last.outcome is Outcome.LEFT and failing):
            raise ReproError(
                "The last step was interrupted by an exception, so the state may be half updated, and "
                "saving it would make a resume wrong. Resume from the last checkpoint instead."
            )
        if not last.may_save:
            self._once.warn(
                "run.save() follows a step(save=False). Gradients that are accumulating anywhere but in a torch "
                "model's .grad are lost on resume. Save after the step that updates the weights."
            )

    def _make(self, save: Save, moment: Moment) -> None:
        self._save(save.tags, moment, background=self._background and not save.stop and not save.tags)
        if save.stop:
            self._parts.policy.saved(stopped=True)
            self._preemption.stopped()
            if self._parts.job.rank == 0:
                done, path = self._parts.stepper.steps_done, self._checkpointer.store.path
                logger.warning("dist_repro: stopping on a signal. Step %d is saved in %s.", done, path)
            raise SystemExit(signals.STATUS)

    def _save(self, tags: Sequence[str], moment: Moment, *, background: bool) -> None:
        parts, done = self._parts, self._parts.stepper.steps_done
        for message in parts.stepper.inbox.misuses():
            self._once.warn(message)
        with self._preemption.saving():
            on_failure = self._preemption.on_failed_save if background else None
            digests = self._checkpointer.save(done, list(tags), in_background=on_failure)
        parts.policy.saved()
        if parts.agent:
            parts.agent.saved(done)
        parts.tracer.saved(done, moment, tags, digests)
