"""The destination of a `Run` with a directory: it resumes the run, makes its saves, and stops it."""

from __future__ import annotations

import logging
import signal
from collections.abc import Collection, Sequence
from typing import NamedTuple, NoReturn

from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.encoding import copy_of
from dist_repro.checkpoint.store import Saved, Store
from dist_repro.errors import ReproError
from dist_repro.process.steps import Outcome, Step
from dist_repro.run import differences, last_save
from dist_repro.run.check_steps import CheckSteps
from dist_repro.run.checkpointer import Checkpointer, Order, Resumed
from dist_repro.run.core import RunCore
from dist_repro.run.gap_start import GapStart
from dist_repro.run.interfaces import Destination
from dist_repro.run.loop_place import SavedPlace
from dist_repro.run.moments import ScriptState
from dist_repro.run.preemption import Preemption
from dist_repro.run.save_policy import Save, SaveInterval
from dist_repro.run.script_saves import ScriptSaves
from dist_repro.run.starting_point import Request
from dist_repro.run.tracer import Moment
from dist_repro.state.agreement import Claim
from dist_repro.state.changes import Change
from dist_repro.state.restoring import Restored

logger = logging.getLogger("dist_repro")

#: The saves whose state the trace records. Half a step must not be compared with the whole one.
_TRACED = (None, manifests.SWAPPED, manifests.LEFT_EPOCH)
#: Check steps need a copy of the state. With more bytes than these besides the models and optimizers, none are taken.
_COPIED = 256 << 20


class Saving(NamedTuple):
    """See `Run`."""

    #: The interval that the script has asked for, and the one in force.
    asked: SaveInterval
    interval: SaveInterval
    keep: int | None
    background: bool
    stop_on: Collection[signal.Signals]


class _Stopped(NamedTuple):
    """The save on which the run has stopped."""

    steps_done: int
    place: SavedPlace
    variables: dict[str, Change]
    #: What undoes the check steps' changes to the variables.
    before_checks: dict[str, Change]


class Directory(Destination):
    """All that it does is collective, apart from being made."""

    def __init__(self, core: RunCore, store: Store, saving: Saving) -> None:
        self.core, self.store, self._saving = core, store, saving
        self.periodic, self.stop_on = saving.asked.is_periodic(), saving.stop_on
        if core.cluster.rank == 0:
            store.claim()
        self._checkpointer = Checkpointer(core.cluster, store, core.registry, saving.keep, core.tracer.last_saved)
        self._preemption = Preemption(
            core.cluster, core.policy, saving.interval, saving.stop_on, self._checkpointer.finish
        )
        self._check = CheckSteps(core.cluster, core.registry, core.options.check_steps if core.tracer.enabled else 0)
        #: Whether check steps were undone, so that the run must start again although the directory is not empty.
        self._rolled_back = False
        self._stopped: _Stopped | None = None
        self._script, self._gap = ScriptSaves(core, self._checkpointer), GapStart(core)
        self._preemption.notify(on_signal=self._expect_last_save, on_idle=self._cut_gap_short)

    def claims(self) -> list[Claim]:
        return [
            Claim("save_every", str(self._saving.asked)),
            Claim("check_steps", self.core.options.check_steps),
            Claim("background", self._saving.background),
        ]

    # Starting

    def check_storage(self, call: str) -> None:
        if self.core.cluster.agree(call, self.core.registry.has_shards, any):
            self._checkpointer.require_shared_storage(call)

    def start_fresh(self, call: str) -> None:
        if not self._rolled_back:
            self._checkpointer.start_fresh(call)
        self.core.start(call, self.core.progress.steps_done)
        self._set_out(call)

    def resume(self, request: Request, *, exact: bool, keep_new: bool) -> int:
        """Load a checkpoint, if there is one, and return the steps done."""
        call, core, exact = "run.resume()", self.core, differences.is_exact(exact)
        if core.policy.deferred() and request == Request() and not core.cluster.agree(call, core.doubts.failing, any):
            self._make_last()
        core.prepare_resume(call)
        self._rolled_back = False
        last_save.discard(self.store.path)
        resumed = self._checkpointer.resume(request, exact=exact, keep_new=keep_new)
        if resumed is None and core.progress.steps_done:
            raise ReproError(
                f"This Run has taken {core.progress.steps_done} steps and has no checkpoint to go back to. Build the "
                "model and the Run again to start over."
            )
        done, repeats, exact, restored, read_again, is_new_run = resumed or Resumed(0, False, True, Restored({}))
        where = self.store.folder(Saved(done)).location
        core.resume(
            call, where, done, restored, exact=exact, repeats=repeats, read_again=read_again, undoes=not is_new_run
        )
        self._script.restart()
        self._set_out(call)
        return done

    def _set_out(self, call: str) -> None:
        self._preemption.start(call, self.core.progress.steps_done)
        self._script.weights.mark()
        self._rolled_back = False

    # Steps

    def at_head(self) -> None:
        if self.core.started and self.core.progress.last and not self._check.running:
            self._script.step_begins()
            if save := self.core.policy.deferred():
                self._make(save, Moment.HEAD)

    def before_step(self, step: Step) -> None:
        last = self.core.progress.last
        if self._check.running and last and last.outcome is Outcome.LEFT:
            self._exit()
        self._script.step_begins()
        if save := self.core.policy.deferred():
            self._make(save, Moment.BEFORE)
        self._gap.step_begins()
        self._check.start_clock()
        self._preemption.before_step(step)

    def after_step(self, step: Step) -> None:
        self._preemption.after_step(step)
        # A loop around `with run.step()` may end at any step, and the code after it is not for a stopped run.
        over = self._check.step_ended(step) or (self._check.running and not self.core.place.goes_on())
        if over and step.outcome is not Outcome.LEFT:
            self._exit()
        if self._check.running:
            return
        self._script.step_ended(step)
        policy = self.core.policy
        # In a `run.steps` loop that goes on, nothing of the script lies between this step and the next.
        waits = step.of_script or step.ends_pass
        if step.in_steps_loop:
            script = self.core.guide.script
            waits = step.ends_loop and (step.ends_pass or not script.is_outermost(script.loop))
            step.postpones_save &= not waits
        if save := policy.after_step(step, waits=waits):
            self._make(save, Moment.AFTER)
        elif waiting := policy.deferred():
            if waiting.stop or waiting.tags:
                self._save_meanwhile(waiting, step)
            policy.defer(waiting)
            self._expect_last_save()
            self.core.watch_loaders()
            self.core.guide.script.hold_outermost()
        ends_loop = waits and step.of_script and (step.in_steps_loop or step.ends_pass)
        if (
            ends_loop
            and self.stop_on
            and step.outcome is Outcome.FINISHED
            and step.may_save
            and self._can_save_here(step)
        ):
            self._preemption.wait_at_most(self._gap.mark(Moment.AFTER if step.in_steps_loop else Moment.BY_HAND))

    def _can_save_here(self, step: Step) -> bool:
        """Whether a resume could enter a loop again that has no item left. A wrapper may have closed the pass."""
        if self.core.guide.script.collects:
            return False
        return self.core.inbox.had_batch if step.ends_pass else self.core.place.epoch_generators is not None

    # Saves

    def _save_meanwhile(self, waiting: Save, step: Step) -> None:
        """A long evaluation may come before the next step, and a preempted job has no time for it."""
        core = self.core
        if not step.in_steps_loop and step.of_script:
            order = Order(tags=waiting.tags, asked=True)
            if waiting.tags or not core.cluster.agree("run.step()", core.guide.is_no_use_to_save, any):
                self._script.between_steps("run.step()", order, self._write_by_hand)
        elif step.of_script and self._can_save_here(step):
            self._make(waiting._replace(stop=False), Moment.AFTER)

    def _make(self, save: Save, moment: Moment) -> None:
        background = self._saving.background and not save.stop and not save.tags
        place, script = self.core.cluster.together("run.save()", lambda: self.core.guide.record(moment))
        self._save(Order(tags=save.tags), moment, place, script, background=background)
        self.core.guide.script.let_go()
        if save.stop:
            self.core.policy.saved(stopped=True)
            done, why = self.core.progress.steps_done, "on a signal" if self._preemption.signalled else "as asked"
            self._preemption.stopped()
            if self.core.job.rank == 0:
                path = self.store.path
                logger.warning("dist_repro: stopping %s. Step %d is saved in %s.", why, done, path)
            if self.core.cluster.agree("run.save()", lambda: self.core.registry.other_size > _COPIED, any):
                self._stopped = _Stopped(done, place, script.variables, {})
                self._exit()
            variables = copy_of(script.variables, self.core.registry.meshes)
            self._stopped = _Stopped(done, place, variables, self.core.guide.copy_for_undoing(moment))
            if not self._check.begin(give_up=self._preemption.interrupter()):
                self._exit()

    def _save(
        self, order: Order, moment: Moment, place: SavedPlace, script: ScriptState, *, background: bool = False
    ) -> Saved:
        """Save between two steps."""
        core, by_hand = self.core, moment is Moment.BY_HAND
        done = core.progress.steps_done if order.step is None else order.step
        if not order.doubt:
            last_save.discard(self.store.path)
        core.differences.meet("run.save()")
        core.inbox.count_passes()
        self._check.pause_clock()
        order = order._replace(step=done, by_hand=by_hand)
        with self._preemption.saving():
            on_failure = self._preemption.on_failed_save if background else None
            saved, digests, refusal = self._checkpointer.save(order, place, script, in_background=on_failure)
        is_sound = not order.doubt and not refusal
        if is_sound:
            self._script.note_saved(done, by_hand=by_hand)
        if order.doubt in _TRACED and not core.guide.runs_twice:
            committed = self._checkpointer.has_committed and is_sound
            core.tracer.saved(done, moment, order.tags, digests, committed=committed)
        if refusal:
            raise refusal
        if is_sound and core.guide.carries_on():  # what the script has changed before its loop is now the saved state
            core.rewind_in_place(self._checkpointer.reader_of(done))
        return saved

    def _write_by_hand(self, order: Order, place: SavedPlace, script: ScriptState, background: bool) -> Saved:
        return self._save(order, Moment.BY_HAND, place, script, background=background)

    def save_now(self, tags: Sequence[str], *, background: bool) -> Saved:
        """For `run.save`."""
        self.stop_if_checking()
        self.core.require_start("run.save()")
        if self.core.progress.step is not None:
            return self._script.inside_step(tags)
        self.core.doubts.refuse_failed_step()
        order = Order(tags=tags, asked=True)
        saved = self._script.between_steps("run.save()", order, self._write_by_hand, background=background)
        if self._script.awaits_rest_of_body():
            self._expect_last_save()
            self.core.guide.script.hold_outermost()
        return saved

    def finish_save(self) -> None:
        self._checkpointer.finish()

    # The last save

    def _expect_last_save(self) -> None:
        """Have the unsaved steps saved as the process ends, in case the script neither goes on nor closes its run."""
        if self.core.started and not self.core.closed:
            last_save.add(self.store.path, self.core.cluster, self._make_last)

    def _cut_gap_short(self) -> None:
        self.core.doubts.gap_cut_short = True

    def _make_last(self) -> None:
        waiting = self.core.policy.deferred()
        if self.core.progress.step is None and not self._check.running and not self.core.differences.error:
            if self.core.doubts.gap_cut_short and (marked := self._gap.go_back("the last save")):
                self._save(Order(), Moment.AFTER, *marked)
            else:
                self._script.last_step("the last save", self._write_by_hand)
        if waiting:
            self.core.policy.defer(waiting)  # the run may yet go on

    # Stopping

    def stop(self) -> None:
        """For `run.stop`. It is not collective."""
        self._preemption.stop()

    def stop_if_checking(self) -> None:
        if self._check.running:
            self._exit()

    def _exit(self) -> NoReturn:
        """End the process after a preemption's save, with the state as it was saved."""
        core = self.core
        stopped, self._stopped = self._stopped, None
        assert stopped is not None
        core.tracer.flush()
        if self._check.running:
            self._check.undo()
            core.abandon_step()
        core.inbox.interrupt()
        core.rewind(
            stopped.steps_done, stopped.place, stopped.variables, self._checkpointer.reader_of(stopped.steps_done)
        )
        if core.guide.way_back:
            core.guide.way_back.reentry.undo_steps(stopped.before_checks)
        self._rolled_back = True
        self._preemption.exit()

    def close(self, *, failed: bool) -> None:
        """Save the last step, and release the run's directory and signals.

        With `failed` it saves nothing and is not collective, since an exception may have been raised on one rank only.
        """
        if self.core.closed:
            return
        core = self.core
        try:
            self.stop_if_checking()
            if core.differences.error or (failed and not core.doubts.gap_cut_short):
                self._checkpointer.settle()
                return
            if not core.doubts.failing():
                core.guide.calls.script_ends()
            if core.doubts.gap_cut_short:
                last_save.make_all(core.cluster)
            elif core.policy.pending or not core.doubts.failing():
                self._script.last_step("run.close()", self._write_by_hand)
            self._checkpointer.finish()
        finally:
            last_save.discard(self.store.path)
            core.close()
            self.store.release()
            self._preemption.close()
