"""A queue of batches for each of this process's ranks, fetched from its shards by whichever workers there are."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

from dist_repro.torch.data import fetching
from dist_repro.torch.data.iterable.shards import Labelled, Point, ShardReader


class _Worker:
    """One worker's shards. Its results come in the order of the requests, and wait here until they are wanted."""

    def __init__(self, shards: Sequence[int], inner: Any) -> None:
        self._requests = requests = deque([*shards, *shards])
        self._arrived: dict[int, deque[Labelled | None]] = {shard: deque() for shard in shards}
        # The inner loader wants a request whenever it hands over a result. It must not refer to this object.
        inner.sampler.next_pass = lambda: iter(lambda: requests.popleft() if requests else None, ...)
        self._results: Iterator[Any] = fetching.start(inner)

    def get(self, shard: int) -> Labelled | None:
        self._requests.append(shard)
        while not self._arrived[shard]:
            index, result = next(self._results)
            if index is not None:
                self._arrived[index].append(result)
        return self._arrived[shard].popleft()


class RankQueues:
    """A rank takes its shards in turn: always from the one that has given the fewest batches."""

    def __init__(
        self,
        shards_of: Mapping[int, Sequence[int]],
        points: Mapping[int, Point],
        workers: int,
        new_reader: Callable[[int], ShardReader],
        new_inner: Callable[[ShardReader], Any],
    ) -> None:
        start = Point(0, "")
        self._turns = {
            rank: sorted(
                (point.batches_read, s) for s in shards if (point := points.get(s, start)).upcoming is not None
            )
            for rank, shards in shards_of.items()
        }
        live = sorted(shard for turns in self._turns.values() for _, shard in turns)
        self._get: dict[int, Callable[[int], Labelled | None]] = {}
        for number in range(min(max(workers, 1), len(live))):
            own = live[number :: max(workers, 1)]
            self._get.update(dict.fromkeys(own, _source(own, new_reader(number), new_inner if workers else None)))
        self.waiting: dict[int, deque[Labelled]] = {rank: deque() for rank in shards_of}

    def top_up(self, count: int) -> None:
        for rank, turns in self._turns.items():
            while turns and len(self.waiting[rank]) < count:
                given, shard = heapq.heappop(turns)
                if result := self._get[shard](shard):
                    self.waiting[rank].append(result)
                    if result.label.after.upcoming is not None:
                        heapq.heappush(turns, (given + 1, shard))


def _source(shards: Sequence[int], reader: ShardReader, new_inner: Any) -> Callable[[int], Labelled | None]:
    return _Worker(shards, new_inner(reader)).get if new_inner else lambda shard: reader[shard][1]
