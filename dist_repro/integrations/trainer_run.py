"""A run inside a trainer that has the loop and the checkpoints. It adds to those what they leave out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Callable

from torch.optim.lr_scheduler import ReduceLROnPlateau

from dist_repro.checkpoint import embedded, upgrade
from dist_repro.checkpoint.contents import Checkpoint
from dist_repro.checkpoint.store import Store
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.data.reader import ResumableLoader
from dist_repro.errors import ReproError, warn
from dist_repro.integrations import first_release
from dist_repro.process.steps import Outcome, Step
from dist_repro.run import differences, tracer
from dist_repro.run.assembly import assemble
from dist_repro.run.core import Options, RunCore
from dist_repro.run.embedded import Embedded
from dist_repro.state.entries import Entry
from dist_repro.storage import paths
from dist_repro.storage.folders import PathLike


def trainer_run(
    home: PathLike, state: Mapping[str, object], *, trace: bool | range, save: Callable[[], None], shards: bool = False
) -> TrainerRun:
    """Collective. `save` has the trainer write a checkpoint. That holds all of `state` but loaders and `Entry`s.

    `shards` says that the trainer restores a sharded model.
    """

    def make() -> tuple[RunCore, TrainerRun]:
        store = store_in(paths.to_write(home))
        core = RunCore(store.home, state, Options(tracer.detailed_steps(trace)))
        return core, TrainerRun(core, store, state, save)

    run = assemble("Setting up dist_repro", make)
    if run.core.registry.meshes and not shards:
        raise ReproError(
            "The model is sharded, which this trainer cannot resume exactly. Use DDP, or FSDP2 with a Run."
        )
    return run


class TrainerRun(Embedded):
    """The destination of a run whose checkpoint travels inside a trainer's own, and what that trainer's hooks call."""

    def __init__(self, core: RunCore, store: Store, state: Mapping[str, object], save: Callable[[], None]) -> None:
        theirs = [name for name, item in state.items() if not isinstance(item, (ResumableLoader, Entry))]
        # A trainer keeps its own machinery in the model's attributes, and saves in the middle of changing it.
        super().__init__(core, theirs, attributes=False)
        core.registry.of_trainer = True
        self._store, self._save = store, save
        if core.cluster.rank == 0:
            store.claim()  # two jobs would mix their traces
        self._has_plateau = any(isinstance(item, ReduceLROnPlateau) for item in state.values())

    def before_step(self, step: Step) -> None:
        if self.core.policy.deferred():
            self._ask_for_save()

    def after_step(self, step: Step) -> None:
        if self.core.policy.after_step(step, waits=step.ends_pass):
            self._ask_for_save()

    def _ask_for_save(self) -> None:
        """Only `dist-repro verify` asks for saves. The others are the trainer's business."""
        self.core.policy.saved()
        self._save()

    def resume_from(self, call: str, where: PathLike, stored: bytes | None, *, exact: bool) -> None:
        """Collective, after the trainer has loaded its checkpoint."""

        def unpack() -> Checkpoint:
            if stored is None:
                raise ReproError(
                    f"{where} was not written with dist_repro, so it lacks the loader's position and the generators. "
                    "Load its weights into the model, and start a new run."
                )
            return embedded.unpack(stored, paths.folder_at(where))

        core, exact = self.core, differences.is_exact(exact)
        checkpoint = core.cluster.together(call, unpack)
        cause = (
            f"{where} is damaged, or the trainer does not restore all of it. Use an earlier checkpoint, or pass "
            "exact=False."
        )
        if upgrade.is_first_trainer_layout(checkpoint.tree(0)):
            first_release.resume(core, call, checkpoint, exact=exact, cause=cause)
        else:
            self.resume(call, checkpoint, exact=exact, cause=cause)
        if self._has_plateau:
            warn(
                "The trainer does not save the metric that ReduceLROnPlateau is about to get, so the resume is exact "
                "only if no step of that scheduler was pending. Use a scheduler that needs no metric."
            )

    def export(self, call: str) -> bytes:
        """Collective: return the bytes that `resume_from` needs, on all ranks."""
        progress = self.core.progress
        data = self.remainder.of_all_ranks(call, progress.steps_done, {}, {}, inside_step=progress.step is not None)
        self.core.supervisor.saved(progress.steps_done, by_hand=False)
        self.core.tracer.write_all()
        return data

    def begin_step(self) -> None:
        self.end_step()  # a trainer may skip the hook that ends one
        self.core.begin_step()

    def end_step(self, *, may_save: bool = False) -> None:
        if self.core.progress.step is not None:
            self.core.end_step(Outcome.FINISHED, may_save=may_save)

    def close(self) -> None:
        """Under `verify` this never returns: what follows training may need files that went elsewhere."""
        self.core.abandon_step()
        self.core.tracer.flush()
        self.core.supervisor.training_ended()
