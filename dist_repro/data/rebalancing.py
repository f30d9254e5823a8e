"""Decides, round by round, which rank gets which batch of an iterable dataset, whose length nobody knows. Frozen.

Each rank has a queue of batches from its own shards. Queues run out at different times, and a rank with an empty one
then gets a batch from another, so that all ranks take the same number of steps and no item is lost. The decisions
depend only on what is left in each queue, so they are the same after a resume and on any number of processes.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

#: How many batches of each rank are known in advance, at least.
LOOKAHEAD = 5


def lookahead(ranks: int, shards: int) -> int:
    """How many batches of each rank must be known.

    With fewer shards than ranks it is more, so some can supply the rest.
    """
    return 2 if ranks == 1 else LOOKAHEAD + 2 * ((ranks - 1) // shards)


def is_the_end(known: Mapping[int, int]) -> bool:
    """Whether less than two rounds are left. It needs all that is left to be known, or else two rounds' worth."""
    return sum(known.values()) < 2 * len(known)


def transfers(known: Mapping[int, int]) -> list[tuple[int, int]]:
    """`(donor, receiver)` for each rank with an empty queue, before the end. The longest queue gives."""
    fullest = sorted((-count, rank) for rank, count in known.items())
    found = []
    for receiver in sorted(rank for rank, count in known.items() if not count):
        found.append((fullest[0][1], receiver))
        heapq.heapreplace(fullest, (fullest[0][0] + 1, fullest[0][1]))
    return found


def spread(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Cut the items into so many parts, in order and as evenly as possible."""
    each, extra = divmod(len(items), parts)
    ends = [part * each + min(part, extra) for part in range(parts + 1)]
    return [items[start:end] for start, end in zip(ends, ends[1:])]
