"""Gives a model that was built on the meta device its first weights, the same on any mesh."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch

from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.rng import derivations, global_generators
from dist_repro.rng.streams import isolate_rng
from dist_repro.torch import private
from dist_repro.torch.state.tensors import is_sharded, placed_like


def _slots(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, dict[str, Any], str]]:
    """Each tensor's name, its owner, and the owner's table and key for it."""
    for prefix, owner in model.named_modules():
        for table in (private.own_parameters(owner), private.buffer_table(owner)):
            yield from ((f"{prefix}.{key}".lstrip("."), owner, table, key) for key in table if table[key] is not None)


@contextmanager
def _alone(owner: torch.nn.Module, table: dict[str, Any], key: str, whole: torch.Tensor) -> Iterator[None]:
    """Give the owner this tensor, and put all its others on the meta device, where a draw costs nothing."""
    before = [(other, name, other[name]) for _, _, other, name in _slots(owner)]
    for other, name, tensor in before:
        other[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    table[key] = whole
    try:
        yield
    finally:
        for other, name, tensor in before:
            other[name] = tensor


def materialize(
    model: torch.nn.Module, device: torch.device | str, init: Callable[[str, torch.Tensor], object] | None = None
) -> None:
    """Move a model from the meta device, before or after `fully_shard`, and initialise it one whole tensor at a time.

    `init(name, tensor)` may fill a parameter or buffer in place. One that it leaves alone is filled by its module's
    `reset_parameters`. Each draws from a stream of the seed and its name.
    """
    seed, before = current().seed, [(*slot, slot[2][slot[3]]) for slot in _slots(model)]
    made = {id(tensor): tensor.detach().clone() for *_, tensor in before if not tensor.is_meta}
    model.to_empty(device=device)
    done: dict[int, torch.Tensor] = {}
    for name, owner, table, key, original in before:
        if id(original) in done:  # tied to an earlier one
            table[key] = done[id(original)]
            continue
        done[id(original)] = target = table[key]
        with torch.no_grad(), isolate_rng():
            if (whole := made.get(id(original))) is None:
                global_generators.rekey(derivations.first_weights(seed, name))
                whole = _draw(name, owner, table, key, device, init)
            whole = placed_like(whole, target)
            target, whole = (private.local_tensor(one) if is_sharded(one) else one for one in (target, whole))
            target.copy_(whole)


def _blank_value(dtype: torch.dtype) -> float:
    """What a new tensor is filled with, to show whether anything has written to it since."""
    if dtype.is_floating_point:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def _draw(name: str, owner: Any, table: dict[str, Any], key: str, device: Any, init: Any) -> torch.Tensor:
    """One tensor's first values, whole: from `init`, or else from its module's `reset_parameters`."""
    like = table[key]
    mark = _blank_value(like.dtype)
    whole = torch.full(like.shape, mark, dtype=like.dtype, device=device)

    def is_blank() -> bool:
        return bool(whole.numel() and (whole.isnan().any() if like.is_floating_point() else (whole == mark).all()))

    if init is not None:
        init(name, whole)
    if is_blank() and (reset := private.parameter_resetter(owner)) is not None:
        with _alone(owner, table, key, whole):
            reset()
            whole = table[key]
    if is_blank():
        raise ReproError(
            f"Nothing has initialised {name}. Give {type(owner).__name__} a reset_parameters(), or fill it in the "
            "function that you pass as materialize(..., init=)."
        )
    return whole
