"""Which share of a dataset this process reads."""

from __future__ import annotations

from typing import NamedTuple

from dist_repro.cluster import reduction_tree
from dist_repro.errors import ReproError, check_integer
from dist_repro.job import current


class Sharding(NamedTuple):
    #: This process's rank among those that divide the data.
    rank: int
    #: The shares that the data is divided into: one for each rank, or for each virtual rank.
    world_size: int
    #: The ranks, real or virtual, whose batches this process fetches.
    ranks: range
    #: Whether the data is divided among all ranks of the job, which must then agree on what it is.
    spans_job: bool
    virtual: bool


def choose(
    *, shard: bool = True, rank: int | None = None, world_size: int | None = None, virtual_ranks: int | None = None
) -> Sharding:
    """From a loader's arguments."""
    job = current()
    if (rank is None) != (world_size is None) or (rank is not None and not shard):
        raise ReproError("Pass rank= and world_size= together, and not with shard=False.")
    spans_job = bool(shard) and rank is None
    if rank is None:
        rank, size = (job.rank, job.world_size) if shard else (0, 1)
    else:
        rank = check_integer("rank", rank, 0)
        size = check_integer("world_size", world_size, rank + 1)
    if virtual_ranks is None:
        return Sharding(rank, size, reduction_tree.leaf(rank), spans_job, virtual=False)
    ranks = reduction_tree.share(virtual_ranks, rank, size)
    return Sharding(rank, int(virtual_ranks), ranks, spans_job, virtual=True)
