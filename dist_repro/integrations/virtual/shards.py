"""Lets a trainer save a model that FSDP2 has sharded as it saves a plain one, so that any mesh can load it."""

from __future__ import annotations

from typing import Any

import torch

from dist_repro.torch.state.tensors import is_sharded, placed_like


def whole(state: Any, *, is_needed: bool) -> Any:
    """Collective: a state dict with whole tensors on the host. A process that writes no file keeps none of them."""
    if is_sharded(state):
        tensor = state.full_tensor()
        return tensor.cpu() if is_needed else None
    if isinstance(state, dict):
        return {key: whole(value, is_needed=is_needed) for key, value in state.items()}
    return state


def cut_for_model(model: torch.nn.Module, state: dict[str, object]) -> None:
    """Replace each whole tensor by this process's part of it."""
    present = model.state_dict()
    state.update({name: placed_like(value, present.get(name)) for name, value in state.items()})


def cut_for_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    numbers = (number for group in state["param_groups"] for number in group["params"])
    owners = dict(zip(numbers, (parameter for group in optimizer.param_groups for parameter in group["params"])))
    cut = {
        number: {name: placed_like(value, owners.get(number)) for name, value in one.items()}
        for number, one in state["state"].items()
    }
    return {**state, "state": cut}
