"""The part of `checkpoint/upgrade.py` that needs the live model: it loads a trainer's checkpoint of release 0.1."""

from __future__ import annotations

from dist_repro.checkpoint import tree_diff
from dist_repro.checkpoint.contents import Checkpoint
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.checkpoint.upgrade import FirstTrainerModel
from dist_repro.errors import ReproError
from dist_repro.run.core import RunCore
from dist_repro.state import agreement, remainder, restoring
from dist_repro.state.entries import Entry
from dist_repro.state.registry import Registry, path
from dist_repro.torch import private, wrappers


class _PerRank(Entry):
    """What each rank has of a model for itself."""

    stable = False
    digests: dict[str, str]

    def load(self, state: FirstTrainerModel, notes: None, *, exact: bool) -> None:
        model, self.digests = self.target, state["digests"]
        buffers = [buffer for owner in model.modules() for buffer in private.persistent_buffers(owner).values()]
        for buffer, saved in zip(buffers, state["buffers"]):
            buffer.copy_(saved)
        wrappers.set_buffer_syncs(wrappers.ddp_in(model), state["sync_buffers"])
        for index, parameter in enumerate(model.parameters()):
            parameter.grad = state["gradients"].get(index)


def resume(core: RunCore, call: str, checkpoint: Checkpoint, *, exact: bool, cause: str) -> None:
    """As `Embedded.resume`. The digests cover each rank's own buffers, so they are checked after loading."""
    cluster, registry = core.cluster, core.registry
    per_rank = _PerRank(registry.entries["model"].target)
    stored = Registry({"loader": registry.entries["loader"].target, "model": per_rank}, ())
    restored = restoring.restore(cluster, call, stored, checkpoint, exact=exact)
    agreement.require_same_run(cluster, call, registry, weights=True)

    def check() -> None:
        states = registry.comparable_states(Encoder())
        for name, saved in per_rank.digests.items():
            if name not in states or saved not in (remainder.digest(states[name]), tree_diff.digest(states[name])):
                raise ReproError(f"After loading, {path(name)} is not what was saved: {cause}")

    if exact:
        cluster.together(call, check)
    core.resume(call, checkpoint.where, checkpoint.manifest.step, restored, exact=exact, repeats=exact)
