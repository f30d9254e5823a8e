"""Reads what release 0.1 stored inside a trainer's checkpoint: only the loader, and one entry for the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from dist_repro.checkpoint.format import tree_diff
from dist_repro.checkpoint.format.contents import Checkpoint
from dist_repro.checkpoint.format.encoding import Encoder
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError
from dist_repro.state import agreement, remainder, restoring
from dist_repro.state.registry import Registry, path
from dist_repro.torch import private, wrappers


class _PerRank:
    dist_repro_exempt = ("_model", "_state")

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._state: Mapping[str, Any] = {}

    def state_dict(self) -> Mapping[str, Any]:
        return self._state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state, model = state, self._model
        buffers = [buffer for owner in model.modules() for buffer in private.persistent_buffers(owner).values()]
        for buffer, saved in zip(buffers, state["buffers"]):
            buffer.copy_(saved)
        wrappers.set_buffer_syncs(wrappers.ddp_in(model), state["sync_buffers"])
        for index, parameter in enumerate(model.parameters()):
            parameter.grad = state["gradients"].get(index)


def restore(
    cluster: Cluster, call: str, registry: Registry, checkpoint: Checkpoint, *, exact: bool, cause: str
) -> None:
    """As `Remainder.restore`, for the first release's layout."""
    per_rank = _PerRank(registry.entries["model"].target)
    stored = Registry({"loader": registry.entries["loader"].target, "model": per_rank}, ())
    restoring.restore(cluster, call, stored, checkpoint, exact=exact)
    agreement.require_same_run(cluster, call, registry, weights=True)

    def check() -> None:
        if not exact:
            return
        states = registry.comparable_states(Encoder())
        for name, saved in per_rank.state_dict()["digests"].items():
            if name not in states or saved not in (remainder.digest(states[name]), tree_diff.digest(states[name])):
                raise ReproError(f"After loading, {path(name)} is not what was saved: {cause}")

    cluster.together(call, check)
