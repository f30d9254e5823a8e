"""What a loader with virtual ranks yields."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dist_repro.errors import ReproError


class VirtualBatch:
    """The batches of this process's virtual ranks, for `VirtualRanks.each`."""

    def __init__(self, count: int, by_rank: dict[int, Any]) -> None:
        self.count = count
        #: With pad=False, the last ranks may have none.
        self.by_rank = by_rank

    def __iter__(self) -> Iterator[Any]:
        raise ReproError(
            "This holds the batches of several virtual ranks. Take them with `for x, y in ranks.each(batch):`."
        )
