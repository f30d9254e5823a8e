"""Starts a `Run`, makes the saves that its policy or its user asks for, and stops it."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from dist_repro.checkpoint.format import manifest as manifests
from dist_repro.checkpoint.format.contents import well_formed
from dist_repro.checkpoint.stores.base import Saved
from dist_repro.errors import Once, ReproError
from dist_repro.job import current
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run import last_save
from dist_repro.run.check_steps import CheckSteps
from dist_repro.run.checkpointer import Checkpointer, Order
from dist_repro.run.loop_place import LoopPlace
from dist_repro.run.parts import Parts
from dist_repro.run.preemption import Preemption
from dist_repro.run.save_policy import Save
from dist_repro.run.script_saves import ScriptSaves
from dist_repro.run.tracer import Moment

logger = logging.getLogger("dist_repro")

#: The saves whose state the trace records. Half a step must not be compared with the whole one.
_TRACED = (None, manifests.SWAPPED, manifests.LEFT_EPOCH)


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
        self._script, self._once = ScriptSaves(parts, checkpointer, self.place), Once()
        preemption.notify(on_signal=self._expect_last_save, on_idle=self._cut_gap_short)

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
        with well_formed(self._checkpointer.store.folder(Saved(steps_done)).location):
            self.place.restart(place, exact=exact)
        self._set_out(call, repeats=repeats)
        if repeats:
            self.place.watch_resume(call)
        self._script.restart()
        self._once = Once()

    def _set_out(self, call: str, *, repeats: bool) -> None:
        steps_done = self._parts.stepper.steps_done
        self._parts.tracer.start(call, steps_done, repeats=repeats)
        self._preemption.start(call, steps_done)
        self._script.weights.mark()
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
        self._script.step_begins()
        if save := self._parts.policy.deferred():
            self._make(save, Moment.BEFORE)
        self._check.start_clock()
        self._script.doubts.clear()

    def after_step(self, step: Step) -> None:
        self.place.count(step)
        # A loop around `with run.step()` may end at any step, and the code after it is not for a stopped run.
        over = self._check.step_ended(step) or (self._check.running and not self.place.goes_on())
        if over and step.outcome is not Outcome.LEFT:
            self._exit()
        if self._check.running:
            return
        self._script.step_ended(step)
        save = self._parts.policy.after_step(step)
        if save and self.place.at_last_item():
            # This may be training's last step, so save now. If it was only an epoch's, a checkpoint from the start of
            # the next step is better, because it leaves no doubt which epoch the script is in.
            self._make(save._replace(stop=False), Moment.AFTER)
            self._parts.policy.defer(save)
        elif save:
            self._make(save, Moment.AFTER)
        elif self._parts.policy.deferred():
            self._expect_last_save()
            for loader in self._parts.registry.loaders.values():
                loader.expect_save()

    # Saves

    def _make(self, save: Save, moment: Moment) -> None:
        background = self._background and not save.stop and not save.tags
        _, place = self._save(Order(tags=save.tags), moment, background=background)
        if save.stop:
            self._parts.policy.saved(stopped=True)
            done, why = self._parts.stepper.steps_done, "on a signal" if self._preemption.signalled else "as asked"
            self._preemption.stopped()
            if self._parts.job.rank == 0:
                path = self._checkpointer.store.path
                logger.warning("dist_repro: stopping %s. Step %d is saved in %s.", why, done, path)
            if not self._check.begin(done, place, give_up=self._preemption.interrupter()):
                self._exit()

    def _save(self, order: Order, moment: Moment, *, background: bool = False) -> tuple[Saved, dict[str, Any]]:
        """Save between two steps. Returns the checkpoint, and the loop's place in it."""
        parts, by_hand = self._parts, moment is Moment.BY_HAND
        done = parts.stepper.steps_done if order.step is None else order.step
        if not order.doubt:
            last_save.discard(self._checkpointer.store.path)
        parts.stepper.inbox.before_save(self._once)
        place = self.place.record(by_hand=by_hand)
        self._check.pause_clock()
        order = order._replace(step=done, by_hand=by_hand)
        with self._preemption.saving():
            on_failure = self._preemption.on_failed_save if background else None
            saved, digests, refusal = self._checkpointer.save(order, place, in_background=on_failure)
        is_sound = not order.doubt and not refusal
        if is_sound:
            self._script.note_saved(done, by_hand=by_hand)
        if order.doubt in _TRACED:
            committed = self._checkpointer.has_committed and is_sound
            parts.tracer.saved(done, moment, order.tags, digests, committed=committed)
        if refusal:
            raise refusal
        return saved, place

    def _write_by_hand(self, order: Order, background: bool) -> Saved:
        return self._save(order, Moment.BY_HAND, background=background)[0]

    def save_now(self, tags: Sequence[str], *, background: bool) -> Saved:
        """For `run.save`."""
        self.stop_if_checking()
        self._require_start("run.save()")
        if self._parts.stepper.step is not None:
            return self._script.inside_step(tags)
        self._script.doubts.refuse_failed_step()
        self.place.raise_saved_doubts()
        order = Order(tags=tags, asked=True)
        return self._script.between_steps("run.save()", order, self._write_by_hand, background=background)

    # The last save

    def _expect_last_save(self) -> None:
        """Have the unsaved steps saved as the process ends, in case the script neither goes on nor closes its run."""
        if self._started and not self._closed:
            last_save.add(self._checkpointer.store.path, self._parts.cluster, self._make_last, self._own_parts())

    def _cut_gap_short(self) -> None:
        self._script.doubts.gap_cut_short = True

    def _make_last(self) -> None:
        waiting = self._parts.policy.deferred()
        if self._parts.stepper.step is None and not self._check.running:
            self._script.last_step("the last save", self._write_by_hand)
        if waiting:
            self._parts.policy.defer(waiting)  # the run may yet go on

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
        self._preemption.exit()

    def close(self, *, failed: bool) -> None:
        """Save the last step, and release the run's directory and signals.

        With `failed` it saves nothing and is not collective, since an exception may have been raised on one rank only.
        """
        if self._closed:
            return
        parts = self._parts
        try:
            self.stop_if_checking()
            if failed and not self._script.doubts.gap_cut_short:
                self._checkpointer.settle()
                return
            self.place.raise_saved_doubts()
            if self._script.doubts.gap_cut_short:
                last_save.make_all(parts.cluster)
            elif parts.policy.pending or not self._script.doubts.failing():
                self._script.last_step("run.close()", self._write_by_hand)
            self._checkpointer.finish()
        finally:
            self._closed = True
            last_save.discard(self._checkpointer.store.path)
            parts.tracer.close()
            self._checkpointer.store.release()
            self._preemption.close()
