"""A run inside a trainer that has the loop and the checkpoints. It adds to those what they leave out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

from torch.optim.lr_scheduler import ReduceLROnPlateau

from dist_repro.checkpoint import embedded
from dist_repro.checkpoint.stores.selection import store_in
from dist_repro.data.resumable import ResumableLoader
from dist_repro.errors import ReproError, warn
from dist_repro.integrations import first_release
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run import tracer
from dist_repro.run.parts import Parts
from dist_repro.run.save_policy import SavePolicy
from dist_repro.startup.initialization import cluster
from dist_repro.state import agreement, remainder
from dist_repro.state.entries import Entry
from dist_repro.state.remainder import Remainder
from dist_repro.storage import paths
from dist_repro.storage.folders import PathLike
from dist_repro.storage.paths import folder_at


class _AskTrainerToSave(Observer):
    """Only `dist-repro verify` asks for saves. The others are the trainer's business."""

    def __init__(self, policy: SavePolicy, save: Callable[[], None]) -> None:
        self._policy, self._save = policy, save

    def before_step(self, step: Step) -> None:
        if self._policy.deferred():
            self._ask()

    def after_step(self, step: Step) -> None:
        if self._policy.after_step(step):
            self._ask()

    def _ask(self) -> None:
        self._policy.saved()
        self._save()


class TrainerRun:
    """A stepper whose checkpoint travels inside the trainer's own."""

    def __init__(
        self,
        home: PathLike,
        state: Mapping[str, Any],
        *,
        trace: bool | range,
        save: Callable[[], None],
        shards: bool = False,
    ) -> None:
        """Collective. `save` has the trainer write a checkpoint. That holds all of `state` but loaders and `Entry`s.

        `shards` says that the trainer restores a sharded model.
        """
        ranks, policy = cluster(), SavePolicy()

        def set_up() -> list[agreement.Claim]:
            self._store = store_in(paths.to_write(home))
            self._parts = Parts(ranks, self._store.home, state, policy, detailed=tracer.detailed_steps(trace))
            if ranks.rank == 0:
                self._store.claim()  # two jobs would mix their traces
            return [agreement.Claim("whether to keep a trace", self._parts.tracer.enabled)]

        agreement.require(ranks, "Setting up dist_repro", set_up)
        self._parts.assemble(_AskTrainerToSave(policy, save))
        self._registry, self._stepper = self._parts.registry, self._parts.stepper
        if self._registry.meshes and not shards:
            raise ReproError(
                "The model is sharded, which this trainer cannot resume exactly. Use DDP, or FSDP2 with a Run."
            )
        self._registry.of_trainer = True
        theirs = [name for name, item in state.items() if not isinstance(item, (ResumableLoader, Entry))]
        # A trainer keeps its own machinery in the model's attributes, and saves in the middle of changing it.
        self._remainder = Remainder(ranks, self._registry, theirs, attributes=False)
        self._has_plateau = any(isinstance(item, ReduceLROnPlateau) for item in state.values())

    @property
    def steps_done(self) -> int:
        return self._stepper.steps_done

    def start(self, call: str, steps_done: int = 0) -> None:
        """Collective. A trainer that is asked to go on has taken steps already, whose streams must not come again."""
        agreement.require_same_run(cluster(), call, self._registry, weights=True)
        self._start(call, steps_done, repeats=False)

    def _start(self, call: str, steps_done: int, *, repeats: bool) -> None:
        self._stepper.restart(steps_done)
        self._parts.tracer.start(call, steps_done, repeats=repeats)

    def resume_from(self, call: str, where: PathLike, stored: bytes | None, *, exact: bool) -> None:
        """Collective, after the trainer has loaded its checkpoint."""

        def unpack() -> Any:
            if stored is None:
                raise ReproError(
                    f"{where} was not written with dist_repro, so it lacks the loader's position and the generators. "
                    "Load its weights into the model, and start a new run."
                )
            return embedded.unpack(stored, folder_at(where))

        checkpoint = cluster().together(call, unpack)
        cause = (
            f"{where} is damaged, or the trainer does not restore all of it. Use an earlier checkpoint, or pass "
            "exact=False."
        )
        if remainder.KEY in checkpoint.tree(0):
            self._remainder.restore(call, checkpoint, exact=exact, cause=cause)
        else:
            first_release.restore(cluster(), call, self._registry, checkpoint, exact=exact, cause=cause)
        if self._has_plateau:
            warn(
                "The trainer does not save the metric that ReduceLROnPlateau is about to get, so the resume is exact "
                "only if no step of that scheduler was pending. Use a scheduler that needs no metric."
            )
        self._start(call, checkpoint.manifest.step, repeats=exact)

    def export(self, call: str) -> bytes:
        """Collective: the bytes that `resume_from` needs, on all ranks."""
        done = self._stepper.steps_done
        data = self._remainder.of_all_ranks(call, done, {}, inside_step=self._stepper.step is not None)
        if self._parts.agent:
            self._parts.agent.saved(done)
        self._parts.tracer.flush()
        return data

    def begin_step(self) -> None:
        self.end_step()  # a trainer may skip the hook that ends one
        self._stepper.begin()

    def end_step(self, *, may_save: bool = False) -> None:
        if self._stepper.step is not None:
            self._stepper.end(Outcome.FINISHED, may_save=may_save)

    def log(self, **values: Any) -> None:
        self._parts.tracer.log(self._stepper.steps_done, values, in_step=self._stepper.step is not None)

    def close(self) -> None:
        """Under `verify` this never returns: what follows training may need files that went elsewhere."""
        self._stepper.abandon()
        self._parts.tracer.flush()
        if self._parts.agent:
            self._parts.agent.wait_to_be_killed()
