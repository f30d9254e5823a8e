"""Starts a `Run`, makes the saves that its policy or its user asks for, and stops it."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from dist_repro.checkpoint.format.contents import well_formed
from dist_repro.errors import Once, ReproError
from dist_repro.job import current
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run import last_save
from dist_repro.run.check_steps import CheckSteps
from dist_repro.run.checkpointer import Checkpointer
from dist_repro.run.loop_place import LoopPlace
from dist_repro.run.parts import Parts
from dist_repro.run.preemption import Preemption
from dist_repro.run.save_policy import Save
from dist_repro.run.tracer import Moment
from dist_repro.run.whole_steps import WholeSteps

logger = logging.getLogger("dist_repro")


class Saver(Observer):
    """The observer that saves a run with a directory. All that it does is collective."""

    def __init__(
        self, parts: Parts, checkpointer: Checkpointer, preemption: Preemption, *, background: bool, check_steps: int
    ) -> None:
        # The parts hold this observer. A cycle would keep the lock and the signal handlers after the run is dropped.
        self._parts: Parts = weakref.proxy(parts)
        self._own_parts = weakref.ref(parts)
        self._checkpointer, self._preemption, self._background = checkpointer, preemption, background
        self._check = CheckSteps(parts.cluster, parts.registry, check_steps if parts.tracer.enabled else 0)
        self.place = LoopPlace(parts)
        self._started = self._closed = False
        #: Whether check steps were undone, so that the trace and the sync point must start again before going on.
        self._rolled_back = False
        self._whole, self._once = WholeSteps(), Once()

    # Starting

    def prepare_resume(self) -> None:
        """Mark the run as not started, so that after a failed resume no step goes on as though none had been tried."""
        self._require_open()
        self._started = False
        last_save.discard(self._checkpointer.store.path)

    def start(self, call: str, steps_done: int, place: Mapping[str, Any], *, repeats: bool, exact: bool = True) -> None:
        """Go on from a step. `repeats` says that the steps from here on should equal any earlier record of them."""
        self._parts.stepper.restart(steps_done)
        self._parts.policy.reset()
        with well_formed(self._checkpointer.store.folder(steps_done).location):
            self.place.restart(place, exact=exact)
        self._set_out(call, repeats=repeats)
        if repeats:
            self.place.watch_resume(call)
        self._whole, self._once = WholeSteps(), Once()

    def _set_out(self, call: str, *, repeats: bool) -> None:
        steps_done = self._parts.stepper.steps_done
        self._parts.tracer.start(call, steps_done, repeats=repeats)
        self._preemption.start(call, steps_done)
        self._started, self._rolled_back = True, False

    def _require_open(self) -> None:
        if self._closed:
            raise ReproError("This Run has been closed. Make a new one, and call run.resume() on it.")

    def _require_start(self, call: str) -> None:
        self._require_open()
        if current() is not self._parts.job and current() != self._parts.job:
            raise ReproError("dist_repro.init() has changed the seed since this Run was made. Make a new Run.")
        if not self._started:
            self._checkpointer.start_fresh(call)
            self._set_out(call, repeats=False)
        elif self._rolled_back:
            self._set_out(call, repeats=False)

    # Steps

    def before_step(self, step: Step) -> None:
        if self._check.running and self._parts.stepper.last and self._parts.stepper.last.outcome is Outcome.LEFT:
            self._exit()
        self._require_start("run.step()")
        self.place.before_step(step)
        if save := self._parts.policy.deferred():
            self._make(save, Moment.BEFORE)
        self._check.start_clock()
        self._whole.step_began()

    def after_step(self, step: Step) -> None:
        self.place.count(step)
        # A loop around `with run.step()` may end at any step, and the code after it is not for a stopped run.
        over = self._check.step_ended(step) or (self._check.running and not self.place.goes_on())
        if over and step.outcome is not Outcome.LEFT:
            self._exit()
        if self._check.running:
            return
        save = self._parts.policy.after_step(step)
        if save and self.place.at_last_item():
            # This may be training's last step, so save now. If it was only an epoch's, a checkpoint from the start of
            # the next step is better, because it leaves no doubt which epoch the script is in.
            self._make(save._replace(stop=False), Moment.AFTER)
            self._parts.policy.defer(save)
        elif save:
            self._make(save, Moment.AFTER)
        elif self._parts.policy.deferred():
            last_save.add(self._checkpointer.store.path, self._parts.cluster, self._make_last, self._own_parts())
            for loader in self._parts.registry.loaders.values():
                loader.expect_save()

    # Saves

    def save_now(self, tags: Sequence[str], *, background: bool) -> int:
        """For `run.save`. Returns the step under which the checkpoint is stored."""
        self.stop_if_checking()
        self._require_start("run.save()")
        stepper = self._parts.stepper
        if stepper.step is not None:
            all_tags = list(self._parts.policy.saved_inside_step(tags))
            place = self.place.record(by_hand=True)
            self._checkpointer.save(stepper.steps_done + 1, all_tags, place, by_hand=True, inside_step=True)
            if self._parts.agent:
                self._parts.agent.saved(stepper.steps_done + 1, by_hand=True)
            return stepper.steps_done + 1
        self._whole.check(stepper, "run.save()")
        self.place.raise_saved_doubts()
        self._save(tags, Moment.BY_HAND, background=background)
        return stepper.steps_done

    def _make(self, save: Save, moment: Moment) -> None:
        place = self._save(save.tags, moment, background=self._background and not save.stop and not save.tags)
        if save.stop:
            self._parts.policy.saved(stopped=True)
            done, why = self._parts.stepper.steps_done, "on a signal" if self._preemption.signalled else "as asked"
            self._preemption.stopped()
            if self._parts.job.rank == 0:
                path = self._checkpointer.store.path
                logger.warning("dist_repro: stopping %s. Step %d is saved in %s.", why, done, path)
            if not self._check.begin(done, place):
                self._exit()

    def _make_last(self) -> None:
        """Make the save that was waiting for a next step.

        It is left out if a scheduler has yet to take its step after the epoch. The script was then cut short there, and
        the older checkpoint is better.
        """
        if self._parts.cluster.agree("the last save", lambda: not self.place.gaps.is_behind(), all):
            policy, waiting = self._parts.policy, self._parts.policy.deferred()
            self._save(waiting.tags if waiting else (), Moment.BY_HAND, background=False)
            policy.defer(waiting)  # the run may yet go on

    def _save(self, tags: Sequence[str], moment: Moment, *, background: bool) -> dict[str, Any]:
        parts, done, by_hand = self._parts, self._parts.stepper.steps_done, moment is Moment.BY_HAND
        last_save.discard(self._checkpointer.store.path)
        parts.stepper.inbox.before_save(self._once)
        place = self.place.record(by_hand=by_hand)
        self._check.pause_clock()
        with self._preemption.saving():
            on_failure = self._preemption.on_failed_save if background else None
            digests = self._checkpointer.save(done, list(tags), place, by_hand=by_hand, in_background=on_failure)
        parts.policy.saved()
        if parts.agent:
            parts.agent.saved(done, by_hand=by_hand)
        parts.tracer.saved(done, moment, tags, digests, committed=self._checkpointer.has_committed)
        return place

    # Stopping

    def stop_if_checking(self) -> None:
        if self._check.running:
            self._exit()

    def _exit(self) -> NoReturn:
        """End the process after a preemption's save, with the state as it was saved."""
        stepper = self._parts.stepper
        if self._check.running:
            self._parts.tracer.flush()
            steps_done, place = self._check.saved
            self._check.undo()
            stepper.abandon()
            stepper.restart(steps_done)
            self._parts.policy.reset()
            self.place.restart(place, exact=True)
            self._rolled_back = True
        stepper.inbox.interrupt()
        raise self._preemption.exit_request()

    def close(self, *, failed: bool) -> None:
        """Make a save that is due, and release the run's directory and signals.

        With `failed` it saves nothing and is not collective, since an exception may have been raised on one rank only.
        """
        if self._closed:
            return
        parts, last = self._parts, self._parts.stepper.last
        try:
            self.stop_if_checking()
            if failed:
                self._checkpointer.settle()
                return
            self.place.raise_saved_doubts()
            if (due := parts.policy.pending) and last and last.may_save and not self._whole.may_be_half_done(last):
                self._save(due.tags, Moment.BY_HAND, background=False)
            self._checkpointer.finish()
        finally:
            self._closed = True
            last_save.discard(self._checkpointer.store.path)
            parts.tracer.close()
            self._preemption.close()
            self._checkpointer.store.release()
