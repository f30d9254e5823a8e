"""A run inside a trainer that has the loop and the checkpoints. It adds to those what they leave out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dist_repro.checkpoint import embedded, gathering, offloading
from dist_repro.checkpoint.format import tree_diff
from dist_repro.checkpoint.format.encoding import Encoder
from dist_repro.checkpoint.format.manifest import Manifest
from dist_repro.checkpoint.stores.selection import store_in
from dist_repro.errors import ReproError, warn
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run import tracer
from dist_repro.run.parts import Parts
from dist_repro.run.save_policy import SavePolicy
from dist_repro.startup.initialization import cluster
from dist_repro.state import agreement, restoring
from dist_repro.state.registry import Registry, path
from dist_repro.storage import paths
from dist_repro.storage.folders import PathLike
from dist_repro.storage.paths import folder_at
from dist_repro.torch import private, wrappers


class _PerRank:
    """The part of a model that each rank has for itself, of which a trainer saves only rank 0's, or nothing."""

    dist_repro_exempt = ("_model", "_wrappers", "accumulating", "digests")

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._wrappers = wrappers.ddp_in(model)
        self.accumulating = False
        #: Of the whole state, to see whether the trainer brings it back.
        self.digests: dict[str, str] = {}

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for owner in self._model.modules() for buffer in private.persistent_buffers(owner).values()]

    def state_dict(self) -> dict[str, Any]:
        parameters = enumerate(self._model.parameters()) if self.accumulating else ()
        return {
            "buffers": self._buffers() if self._wrappers else [],
            "sync_buffers": wrappers.buffer_syncs(self._wrappers),
            "gradients": {index: p.grad.detach() for index, p in parameters if p.grad is not None},
            "digests": self.digests,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for buffer, saved in zip(self._buffers(), state["buffers"]):
            buffer.copy_(saved)
        wrappers.set_buffer_syncs(self._wrappers, state["sync_buffers"])
        for index, parameter in enumerate(self._model.parameters()):
            parameter.grad = state["gradients"].get(index)
        self.accumulating, self.digests = bool(state["gradients"]), state["digests"]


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


def _digest(state: Any) -> str:
    """A trainer moves its tensors between devices as it likes: Lightning does when `fit` ends."""
    return tree_diff.digest(tree_diff.on_host(state))


class TrainerRun:
    """A stepper whose checkpoint travels inside the trainer's own."""

    def __init__(
        self, home: PathLike, state: Mapping[str, Any], *, trace: bool | range, save: Callable[[], None]
    ) -> None:
        """Collective. `state` needs "model" and "loader", and `save` has the trainer write a checkpoint."""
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
        if self._registry.meshes:
            raise ReproError(
                "The model is sharded, which this trainer cannot resume exactly. Use DDP, or FSDP2 with a Run."
            )
        self._per_rank = _PerRank(state["model"])
        self._left_out = Registry({"loader": state["loader"], "model": self._per_rank}, ())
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
        restoring.restore(cluster(), call, self._left_out, checkpoint, exact=exact)
        agreement.require_same_run(cluster(), call, self._registry, weights=True)
        if exact:
            states = self._states(call)
            cluster().together(call, lambda: self._check_loaded(where, states))
        if self._has_plateau:
            warn(
                "The trainer does not save the metric that ReduceLROnPlateau is about to get, so the resume is exact "
                "only if no step of that scheduler was pending. Use a scheduler that needs no metric."
            )
        self._start(call, checkpoint.manifest.step, repeats=exact)

    def _states(self, call: str) -> dict[str, Any]:
        """Collective. Only one of the ranks that have a tensor reads it from its device."""
        encoder = Encoder(leave_on_device=True)
        states = cluster().together(call, lambda: self._registry.comparable_states(encoder))
        states.pop("loader", None)
        return dict(offloading.offload(cluster(), call, encoder, states, None))

    def _check_loaded(self, where: PathLike, states: Mapping[str, Any]) -> None:
        def matches(name: str, digest: str) -> bool:
            """The first release's digests included the devices."""
            return name in states and digest in (_digest(states[name]), tree_diff.digest(states[name]))

        if changed := [path(name) for name, digest in self._per_rank.digests.items() if not matches(name, digest)]:
            raise ReproError(
                f"After loading {where}, {', '.join(changed)} is not what was saved: the checkpoint is damaged, or "
                "the trainer does not restore all of it. Use an earlier checkpoint, or pass exact=False."
            )

    def export(self, call: str, *, accumulating: bool) -> bytes:
        """Collective: the bytes that `resume_from` needs, on all ranks."""
        ranks, states = cluster(), self._states(call)
        self._per_rank.accumulating = accumulating
        self._per_rank.digests = {name: _digest(state) for name, state in states.items()}

        def capture() -> Any:
            return self._left_out.complete(self._left_out.encode(encoder := Encoder()), encoder)

        own = ranks.together(call, capture)
        share = gathering.gather(ranks, call, own.tree, own.blobs, ())
        done = self._stepper.steps_done
        manifest = Manifest(done, self._parts.job.seed, ranks.world_size, None, own.tree["environment"])
        manifest.inside_step = self._stepper.step is not None
        if self._parts.agent:
            self._parts.agent.saved(done)
        self._parts.tracer.flush()
        return bytes(ranks.transport.broadcast(embedded.pack(manifest, share) if ranks.rank == 0 else b"", 0))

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
