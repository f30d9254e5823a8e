"""A run inside a trainer that has the loop and the checkpoints. It adds to those what they leave out."""

from __future__ import annotations

import logging
import signal
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Callable, NoReturn

from dist_repro.checkpoint import embedded, upgrade
from dist_repro.checkpoint.contents import Checkpoint
from dist_repro.checkpoint.store import Store
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.data.reader import ResumableLoader
from dist_repro.errors import ReproError
from dist_repro.integrations import first_release
from dist_repro.integrations.shadows import nothing, shadowed
from dist_repro.process.steps import Outcome, Step
from dist_repro.rng.streams import isolate_rng
from dist_repro.run import tracer
from dist_repro.run.assembly import assemble
from dist_repro.run.check_steps import CheckSteps
from dist_repro.run.core import Options, RunCore
from dist_repro.run.embedded import Embedded
from dist_repro.run.preemption import Preemption
from dist_repro.run.save_policy import SaveInterval
from dist_repro.state import remainder
from dist_repro.state.entries import Entry
from dist_repro.state.undoing import Undo
from dist_repro.storage import paths
from dist_repro.storage.folders import PathLike

logger = logging.getLogger("dist_repro")

_CALL = "Training"

#: Has the trainer write a checkpoint, and returns where. Its argument says whether the process is about to end.
Save = Callable[[bool], object]


def trainer_run(
    home: PathLike, state: Mapping[str, object], *, trace: bool | range, save: Save, stop_on: Collection[signal.Signals]
) -> TrainerRun:
    """Collective. The trainer's checkpoints hold all of `state` but loaders and `Entry`s."""

    def make() -> tuple[RunCore, TrainerRun]:
        store = store_in(paths.to_write(home))
        core = RunCore(store.home, state, Options(tracer.detailed_steps(trace)))
        return core, TrainerRun(core, store, state, save, stop_on)

    return assemble("Setting up dist_repro", make)


def unpack(where: PathLike, stored: bytes | None) -> Checkpoint:
    if stored is None:
        raise ReproError(
            f"{where} was not written with dist_repro, so it lacks the loader's position and the generators. "
            "Load its weights into the model, and start a new run."
        )
    return embedded.unpack(stored, paths.folder_at(where))


class TrainerRun(Embedded):
    """The destination of a run whose checkpoint travels inside a trainer's own, and what that trainer's hooks call."""

    def __init__(
        self, core: RunCore, store: Store, state: Mapping[str, object], save: Save, stop_on: Collection[signal.Signals]
    ) -> None:
        theirs = [name for name, item in state.items() if not isinstance(item, (ResumableLoader, Entry))]
        super().__init__(core, theirs)
        core.registry.of_trainer = True
        self._store, self._save, self.stop_on = store, save, stop_on
        if core.cluster.rank == 0:
            store.claim()  # two jobs would mix their traces
        self.preemption = Preemption(core.cluster, core.policy, SaveInterval(None), stop_on, nothing)
        self._check = CheckSteps(core.cluster, core.registry, core.options.check_steps if core.tracer.enabled else 0)
        #: Whether it has saved on a signal, and so is on its way out.
        self.is_leaving = False
        #: Keeps what the virtual ranks hold, which is no part of the core's state.
        self.around_undoing: Callable[[], AbstractContextManager[None]] = nullcontext

    def on_any_rank(self, holds: bool) -> bool:
        """Collective. Ranks may have different callbacks, and must still make the same collective calls."""
        return bool(self.core.cluster.agree(_CALL, lambda: holds, any))

    # Starting

    def start(self, call: str, steps_done: int) -> None:
        super().start(call, steps_done)
        self._listen(call)

    def resume_from(self, call: str, where: PathLike, stored: bytes | None, *, exact: bool) -> None:
        """Collective, after the trainer has loaded its checkpoint."""
        core, registry = self.core, self.core.registry
        checkpoint = core.cluster.together(call, lambda: unpack(where, stored))
        if exact and checkpoint.manifest.inside_step:
            raise ReproError(
                f"{where} was saved inside a step or a validation, which a resume cannot enter. Resume from a "
                "checkpoint that was saved at the end of a batch, a validation or an epoch, or pass exact=False."
            )
        cause = (
            f"{where} is damaged, or the trainer does not restore all of it. Use an earlier checkpoint, or pass "
            "exact=False."
        )
        saved = checkpoint.tree(0)["entries"]
        entries = {name: entry for name, entry in registry.entries.items() if name != "trainer" or name in saved}
        with shadowed(registry, entries=entries):
            if upgrade.is_first_trainer_layout(checkpoint.tree(0)):
                first_release.resume(core, call, checkpoint, exact=exact, cause=cause)
            else:
                self.resume(call, checkpoint, exact=exact, cause=cause)
        self._listen(call)

    def _listen(self, call: str) -> None:
        self.preemption.start(call, self.core.progress.steps_done)
        self.preemption.keep_waiting()

    @contextmanager
    def undoing(self, is_needed: bool) -> Iterator[None]:
        """Collective: undo what hooks do to the state, for a launch that has to call them a second time."""
        with shadowed(self.core.registry.entries["trainer"], comparable=True):  # others are not undone
            undo = Undo(self.core.cluster, self.core.registry, None) if self.on_any_rank(is_needed) else None
        with self.around_undoing() if undo else nullcontext():
            with isolate_rng():
                yield
            if undo:
                undo.apply(_CALL)

    def attributes_digest(self) -> str:
        entries = self.core.registry.entries.values()
        return remainder.digest_of([one.changed_attributes(by_hand=True).values for one in entries], "trainer")

    # Steps

    def begin_step(self) -> None:
        self.end_step(may_save=False)  # a trainer may skip the hook that ends one
        self.core.begin_step()

    def end_step(self, *, may_save: bool = True) -> None:
        if self.core.progress.step is not None:
            self.core.end_step(Outcome.FINISHED, may_save=may_save)

    def before_step(self, step: Step) -> None:
        self._check.start_clock()
        self.preemption.before_step(step)

    def after_step(self, step: Step) -> None:
        self.preemption.after_step(step)
        self.preemption.keep_waiting()
        if self._check.step_ended(step) and step.outcome is Outcome.FINISHED:
            self._exit()

    # Saves

    def before_save(self, call: str) -> None:
        """Collective, before the trainer writes anything: a run that differs must leave the checkpoints alone."""
        self.stop_if_checking()
        self.core.differences.meet(call)
        self._check.pause_clock()

    def export(self, call: str, *, can_resume: bool = True) -> bytes:
        """Collective: return the bytes that `resume_from` needs, on all ranks."""
        progress = self.core.progress
        inside = progress.step is not None or not can_resume
        data = self.remainder.of_all_ranks(call, progress.steps_done, {}, {}, inside_step=inside)
        self.core.supervisor.saved(progress.steps_done, by_hand=False)
        self.core.tracer.expect_repeats(progress.steps_done)
        return data

    def pause(self, *, after_long_gap: bool = False) -> None:
        """Collective, where the trainer can save: make a save that a signal or `dist-repro verify` has asked for.

        After an evaluation or an epoch the ranks ask each other at once, since the next step may be far off.
        """
        core = self.core
        if self._check.running or (core.progress.last and not core.progress.last.may_save):
            return
        if after_long_gap:
            self._check.pause_clock()
            self.preemption.meet_now(_CALL)
        if not (save := core.policy.pending):
            return
        where = self._save(save.stop)
        core.policy.saved(stopped=True)
        if save.stop:
            self.is_leaving = True
            self.preemption.stopped()
            if core.job.rank == 0:
                logger.warning(
                    "dist_repro: stopping on a signal. Step %d is saved in %s.", core.progress.steps_done, where
                )
            if not self._check.begin(give_up=self.preemption.interrupter()):
                self._exit()

    # Stopping

    def stop_if_checking(self) -> None:
        """Call it before whatever check steps must not do: an evaluation, the end of an epoch, or a save."""
        if self._check.running:
            self._exit()

    def _exit(self) -> NoReturn:
        self.release()
        self.preemption.exit()

    def release(self) -> None:
        """Stop listening for signals, and put back what check steps have changed. It is not collective."""
        self.core.tracer.flush()
        if self._check.running:
            self._check.undo()
        self.preemption.close()

    def close(self) -> None:
        """Under `verify` this never returns: what follows training may need files that went elsewhere."""
        self.stop_if_checking()
        self.core.abandon_step()
        self.core.differences.meet(_CALL)
        self.release()
        self.core.supervisor.training_ended()
