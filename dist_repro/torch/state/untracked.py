"""Finds torch objects with state that a run does not save."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch

from dist_repro.torch import private
from dist_repro.torch.state import third_party
from dist_repro.torch.state.inspector import SCHEDULERS


def _held(value: Any, depth: int) -> Iterator[Any]:
    """What an object keeps in its attributes and their containers."""
    yield value
    if depth and not isinstance(value, (torch.nn.Module, torch.Tensor, type)):
        inner = value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", {})
        for item in inner.values() if isinstance(inner, dict) else inner:
            yield from _held(item, depth - 1)


def find(objects: Sequence[Any], known: Sequence[Any]) -> Iterator[tuple[Any, Callable[[], Any]]]:
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    covered = {
        id(held): held
        for value in known
        for held in _held(value, 3)
        # A scheduler holds its optimizer, but does not save it.
        if not isinstance(value, SCHEDULERS) or isinstance(held, SCHEDULERS)
    }
    kinds = (torch.optim.Optimizer, scaler, *SCHEDULERS, torch.nn.Module)
    found = [value for value in objects if issubclass(type(value), kinds) and id(value) not in covered]
    for value in found:
        if not isinstance(value, torch.nn.Module) and not third_party.is_wrapper(value):
            yield value, value.state_dict

    def tensors(module: torch.nn.Module) -> list[torch.Tensor]:
        return [*module.parameters(), *module.buffers()]

    saved = {id(t) for value in covered.values() if isinstance(value, torch.nn.Module) for t in tensors(value)}
    saved.update(covered)
    modules = [value for value in found if isinstance(value, torch.nn.Module) and private.is_initialized(value)]
    children = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in children and (unsaved := [t for t in tensors(module) if id(t) not in saved]):
            yield module, unsaved.copy
