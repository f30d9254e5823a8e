"""Decides, round by round, which rank gets which batch of a stream whose length nobody knows.

Each rank has a lane of batches from its own shards. Lanes run dry at different times, and then borrow from the
others, so that all ranks take the same number of steps and no item is lost. Decisions depend only on what is
left in each lane, so they are the same after a resume and on any number of processes.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")

#: How many batches of each lane are known in advance, at least.
LOOKAHEAD = 5


def lookahead(lanes: int, shards: int) -> int:
    """With fewer shards than lanes, those that have one must see further, to lend to the rest."""
    return 2 if lanes == 1 else LOOKAHEAD + 2 * ((lanes - 1) // shards)


def is_the_end(known: Mapping[int, int]) -> bool:
    """Whether less than two rounds are left. It needs all that is left to be known, or else two rounds' worth."""
    return sum(known.values()) < 2 * len(known)


def loans(known: Mapping[int, int]) -> list[tuple[int, int]]:
    """`(lender, borrower)` for each dry lane, before the end. The fullest lane lends."""
    fullest = sorted((-count, lane) for lane, count in known.items())
    found = []
    for borrower in sorted(lane for lane, count in known.items() if not count):
        found.append((fullest[0][1], borrower))
        heapq.heapreplace(fullest, (fullest[0][0] + 1, fullest[0][1]))
    return found


def spread(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """In order, and as evenly as possible."""
    each, extra = divmod(len(items), parts)
    ends = [part * each + min(part, extra) for part in range(parts + 1)]
    return [items[start:end] for start, end in zip(ends, ends[1:])]
