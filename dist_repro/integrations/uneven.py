"""Gathers from real ranks in a training step. An epoch's last batches may differ by a sample, since we pad none."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch

from dist_repro.errors import ReproError

Stock = Callable[..., Any]


def _lengths(gather: Stock, tensor: torch.Tensor) -> list[int]:
    """Each rank's count of rows. Gathering unequal ones would crash over gloo, and hang over NCCL."""
    return list(gather(torch.tensor([len(tensor)], device=tensor.device)).flatten().tolist()) if tensor.dim() else [1]


def joined(stock: Stock, tensor: Any) -> Any:
    """In the place of Accelerate's `gather`, which puts the ranks' rows one after the other."""

    def gather(one: torch.Tensor) -> Any:
        lengths = _lengths(stock, one)
        if min(lengths) == (most := max(lengths)):
            return stock(one)
        padded = stock(torch.cat([one, one.new_zeros(most - len(one), *one.shape[1:])]))
        return torch.cat([rows[:length] for rows, length in zip(padded.split(most), lengths)])

    return sys.modules["accelerate.utils"].recursively_apply(gather, tensor, error_on_other_type=True)


def stacked(stock: Stock, tensor: torch.Tensor, group: object = None, sync_grads: bool = False) -> Any:
    """In the place of Lightning's `all_gather`, whose result has a dimension for the ranks."""
    if len(set(lengths := _lengths(lambda one: stock(one, group), tensor))) > 1:
        raise ReproError(
            f"all_gather got {', '.join(map(str, lengths))} rows from the ranks, and cannot stack those. If these are "
            "the last batches of an epoch, give the training loader drop_last=True."
        )
    return stock(tensor, group, sync_grads)
