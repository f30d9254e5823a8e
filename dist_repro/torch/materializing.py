"""Gives a model that was built on the meta device its first weights, the same on any mesh."""

from __future__ import annotations

from typing import Callable, NamedTuple

import torch

from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.rng import derivations, global_generators
from dist_repro.rng.streams import isolate_rng
from dist_repro.torch import private
from dist_repro.torch.state.tensors import is_sharded, placed_like

Init = Callable[[str, torch.Tensor], object]


class _Slot(NamedTuple):
    """Where a parameter or buffer is held, and the tensor that was there as the slot was listed."""

    name: str
    owner: torch.nn.Module
    table: dict[str, torch.Tensor | None]
    key: str
    original: torch.Tensor

    def get(self) -> torch.Tensor:
        tensor = self.table[self.key]
        assert tensor is not None
        return tensor

    def set(self, tensor: torch.Tensor) -> None:
        self.table[self.key] = tensor


def _slots(model: torch.nn.Module) -> list[_Slot]:
    return [
        _Slot(f"{prefix}.{key}".lstrip("."), owner, table, key, tensor)
        for prefix, owner in model.named_modules()
        for table in (private.own_parameters(owner), private.buffer_table(owner))
        for key, tensor in table.items()
        if tensor is not None
    ]


def _reset_alone(slot: _Slot, whole: torch.Tensor, reset: Callable[[], object]) -> torch.Tensor:
    """Reset the owner with this tensor in the slot, and its others on the meta device, where a draw costs nothing."""
    others = _slots(slot.owner)
    for other in others:
        other.set(torch.empty(other.original.shape, dtype=other.original.dtype, device="meta"))
    slot.set(whole)
    try:
        reset()
        return slot.get()
    finally:
        for other in others:
            other.set(other.original)


def materialize(model: torch.nn.Module, device: torch.device | str, init: Init | None = None) -> None:
    """Move a model from the meta device, before or after `fully_shard`, and initialise it one whole tensor at a time.

    `init(name, tensor)` may fill a parameter or buffer in place. One that it leaves alone is filled by its module's
    `reset_parameters`. Each draws from a stream of the seed and its name.
    """
    seed, slots = current().seed, _slots(model)
    made = {id(slot.original): slot.original.detach().clone() for slot in slots if not slot.original.is_meta}
    model.to_empty(device=device)
    done: dict[int, torch.Tensor] = {}
    for slot in slots:
        if id(slot.original) in done:  # tied to an earlier one
            slot.set(done[id(slot.original)])
            continue
        done[id(slot.original)] = target = slot.get()
        with torch.no_grad(), isolate_rng():
            if (whole := made.get(id(slot.original))) is None:
                global_generators.rekey(derivations.first_weights(seed, slot.name))
                whole = _draw(slot, device, init)
            whole = placed_like(whole, target)
            target, whole = (private.local_tensor(one) if is_sharded(one) else one for one in (target, whole))
            target.copy_(whole)


def _blank_value(dtype: torch.dtype) -> float:
    """What a new tensor is filled with, to show whether anything has written to it since."""
    if dtype.is_floating_point:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def _draw(slot: _Slot, device: torch.device | str, init: Init | None) -> torch.Tensor:
    """One tensor's first values, whole: from `init`, or else from its module's `reset_parameters`."""
    name, owner, like = slot.name, slot.owner, slot.get()
    mark = _blank_value(like.dtype)
    whole = torch.full(like.shape, mark, dtype=like.dtype, device=device)

    def is_blank() -> bool:
        return bool(whole.numel() and (whole.isnan().any() if like.is_floating_point() else (whole == mark).all()))

    if init is not None:
        init(name, whole)
    if is_blank() and (reset := private.parameter_resetter(owner)) is not None:
        whole = _reset_alone(slot, whole, reset)
    if is_blank():
        raise ReproError(
            f"Nothing has initialised {name}. Give {type(owner).__name__} a reset_parameters(), or fill it in the "
            "function that you pass as materialize(..., init=)."
        )
    return whole
