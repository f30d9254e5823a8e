"""The mean of one value from each virtual rank, added in the tree."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, Callable

import torch

from dist_repro.cluster import reduction_tree
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError


def as_metric(value: Any) -> torch.Tensor:
    """A copy to be averaged: in float32 for a float tensor of up to 32 bits, and in float64 for anything else."""
    if isinstance(value, torch.Tensor) and not value.is_complex():
        narrow = value.is_floating_point() and value.dtype != torch.float64
        return value.detach().to(torch.float32 if narrow else torch.float64, copy=True)
    if isinstance(value, numbers.Real):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    raise ReproError(f"ranks.mean() got a {type(value).__name__}. Pass a real number or a tensor.")


def means(cluster: Cluster, count: int, by_rank: Callable[[], Mapping[int, list[torch.Tensor]]]) -> list[Any]:
    """Collective. `by_rank()` maps this process's virtual ranks to their values, and the result has the mean of
    all first values, of all second ones, and so on, as nested lists."""

    def propose() -> list[Any]:
        mine = by_rank()
        return [[rank, [[v.dtype == torch.float64, v.tolist()] for v in values]] for rank, values in mine.items()]

    def decide(by_process: list[Any]) -> list[Any]:
        given = {
            rank: [torch.tensor(v, dtype=torch.float64 if wide else torch.float32, device="cpu") for wide, v in values]
            for ranks in by_process
            for rank, values in ranks
        }
        if len({tuple((value.dtype, value.shape) for value in values) for values in given.values()}) != 1:
            raise ReproError(
                "The virtual ranks gave ranks.mean() different numbers, shapes or dtypes of values. Call it "
                "equally often, with the same sort of value, in every rank's turn."
            )
        results = []
        for index, first in enumerate(next(iter(given.values()))):
            leaves = (
                (reduction_tree.leaf(r), given[r][index] if r in given else torch.zeros_like(first))
                for r in range(count)
            )
            results.append((reduction_tree.total(leaves, count, torch.add) / len(given)).tolist())
        return results

    result: list[Any] = cluster.agree("ranks.mean()", propose, decide)
    return result
