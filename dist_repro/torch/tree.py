"""The one order in which gradients are added. Frozen: it decides users' bits."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def prescale(leaf: torch.Tensor, count: int) -> None:
    """float16 is divided before the sum, which could overflow where the mean does not."""
    if leaf.dtype == torch.float16:
        leaf.div_(count)


def mean(rows: Sequence[torch.Tensor], count: int) -> torch.Tensor:
    """Add neighbours, then neighbouring sums, and so on: ((0+1)+(2+3))+4. The rows are overwritten.

    Each element is rounded alone, so its result cannot depend on where it lies in a buffer.
    """
    span = 1
    while span < len(rows):
        for left in range(0, len(rows) - span, 2 * span):
            rows[left].add_(rows[left + span])
        span *= 2
    return rows[0] if rows[0].dtype == torch.float16 else rows[0].div_(count)
