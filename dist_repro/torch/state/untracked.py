"""Finds torch objects with state that a run does not save."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch

from dist_repro.objects import Node, attributes_of, walk
from dist_repro.torch import private
from dist_repro.torch.state import third_party
from dist_repro.torch.state.inspector import SCHEDULERS


def _held(node: Node[str]) -> list[tuple[str, object]]:
    """What an object keeps in its attributes, or a container in its items. What is exempt is not reported either."""
    value = node.value
    if isinstance(value, (torch.nn.Module, torch.Tensor, type)):
        return []
    inner = value if isinstance(value, (dict, list, tuple)) else attributes_of(value)
    return [("", item) for item in (inner.values() if isinstance(inner, dict) else inner)]


def find(objects: Sequence[Any], known: Sequence[object]) -> Iterator[tuple[object, Callable[[], object]]]:
    scaler = getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)
    covered = {
        id(held.value): held.value
        for value in known
        for held in walk([("", value)], _held, max_depth=3)
        # A scheduler holds its optimizer, but does not save it.
        if not isinstance(value, SCHEDULERS) or isinstance(held.value, SCHEDULERS)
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
