"""Which share of a dataset this process reads."""

from __future__ import annotations

from typing import NamedTuple

from dist_repro.cluster import reduction_tree
from dist_repro.errors import ReproError, check_integer
from dist_repro.job import current

_round_robin = False


def deal(*, round_robin: bool) -> None:
    """Set how virtual ranks are dealt to the processes.

    A sharded model needs neighbours to take their turns at once.
    """
    global _round_robin
    _round_robin = round_robin


class Sharding(NamedTuple):
    #: This process's rank among those that divide the data.
    rank: int
    #: The shares that the data is divided into: one for each rank, or for each virtual rank.
    world_size: int
    processes: int
    #: Whether the data is divided among all ranks of the job, which must then agree on what it is.
    spans_job: bool
    virtual: bool

    @property
    def ranks(self) -> range:
        """Those, real or virtual, whose batches this process fetches."""
        return reduction_tree.share(self.world_size, self.rank, self.processes, round_robin=_round_robin)


def choose(
    *, shard: bool = True, rank: int | None = None, world_size: int | None = None, virtual_ranks: int | None = None
) -> Sharding:
    """The sharding that a loader's arguments ask for."""
    job = current()
    if (rank is None) != (world_size is None) or (rank is not None and not shard):
        raise ReproError(
            f"rank={rank!r}, world_size={world_size!r} and shard={shard!r} do not name one share of the data. Pass "
            "rank= and world_size= together, and not with shard=False."
        )
    spans_job = bool(shard) and rank is None
    if rank is None:
        rank, size = (job.rank, job.world_size) if shard else (0, 1)
    else:
        rank = check_integer("rank", rank, 0)
        size = check_integer("world_size", world_size, rank + 1)
    if virtual_ranks is None:
        return Sharding(rank, size, size, spans_job, virtual=False)
    reduction_tree.share(virtual_ranks, rank, size)  # refuses a bad count
    return Sharding(rank, int(virtual_ranks), size, spans_job, virtual=True)
