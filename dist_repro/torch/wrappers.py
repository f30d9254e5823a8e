"""Looks through DDP and torch.compile, and at what DDP keeps outside its `state_dict`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch.nn.parallel import DistributedDataParallel

from dist_repro.torch import private

PARALLEL = (DistributedDataParallel, torch.nn.DataParallel)


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != private.COMPILED)


def _wrapped_by(model: torch.nn.Module) -> torch.nn.Module | None:
    """The next module in, or None if this is no wrapper."""
    if isinstance(model, PARALLEL):
        return cast(torch.nn.Module, model.module)
    return uncompiled(model) if private.wraps_compiled(model) else None


def bare(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside DDP and torch.compile."""
    inner = _wrapped_by(model)
    return model if inner is None else bare(inner)


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return getattr(model, private.COMPILED, model)


def holds_attributes(module: torch.nn.Module) -> bool:
    """Whether it is a wrapper that keeps what is assigned to it. Newer torch.compile hands that to the model inside."""
    return isinstance(module, PARALLEL) or (private.wraps_compiled(module) and "__setattr__" not in vars(type(module)))


def wrappers_with_attributes(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those around the bare model, from the innermost out."""
    if (inner := _wrapped_by(model)) is None:
        return []
    found = wrappers_with_attributes(inner)
    return [*found, model] if holds_attributes(model) else found


def is_compiled(model: torch.nn.Module) -> bool:
    return any(private.wraps_compiled(part) or private.is_compiled_in_place(part) for part in model.modules())


def ddp_in(model: torch.nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def buffer_syncs(wrappers: Sequence[DistributedDataParallel]) -> list[bool]:
    """Whether each one's next forward first copies rank 0's buffers. An evaluation turns that off."""
    return [bool(wrapper.require_forward_param_sync) for wrapper in wrappers]


def set_buffer_syncs(wrappers: Sequence[DistributedDataParallel], syncs: Sequence[bool]) -> None:
    for wrapper, sync in zip(wrappers, syncs):
        wrapper.require_forward_param_sync = sync
