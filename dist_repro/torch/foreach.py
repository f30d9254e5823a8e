"""One operation on many tensors, in a few kernel launches. Each element is rounded as it would be alone."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Callable

import torch

from dist_repro.torch import private

Pairs = Iterable[tuple[torch.Tensor, torch.Tensor]]


def _by_kind(operation: Callable[..., object], pairs: Pairs) -> None:
    """torch launches one kernel for a list only if it has one dtype and one device."""
    groups: dict[tuple[torch.dtype, torch.device], list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for pair in pairs:
        groups.setdefault((pair[0].dtype, pair[0].device), []).append(pair)
    with torch.no_grad():
        for group in groups.values():
            operation(*zip(*group))


def kinds(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The tensors, in lists of one dtype and one device."""
    groups: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    return list(groups.values())


def copy(pairs: Pairs) -> None:
    """Copy the second of each pair into the first."""
    _by_kind(private.foreach_copy, pairs)


def add(pairs: Pairs) -> None:
    """Add the second of each pair to the first."""
    _by_kind(private.foreach_add, pairs)
