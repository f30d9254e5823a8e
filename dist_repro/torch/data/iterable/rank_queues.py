"""A queue of batches for each of this process's ranks, fetched from its shards by whichever workers there are."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

from dist_repro.torch.data import fetching
from dist_repro.torch.data.iterable.shards import Label, Point, Reader

Labelled = tuple[Any, Label]


class _Worker:
    """One worker's shards. Its results come in the order of the requests, and wait here until they are wanted."""

    def __init__(self, shards: Sequence[int], engine: Any) -> None:
        self._requests = requests = deque([*shards, *shards])
        self._arrived: dict[int, deque[Labelled | None]] = {shard: deque() for shard in shards}
        # The engine wants a request whenever it hands over a result. It must not refer to this object.
        engine.sampler.next_pass = lambda: iter(lambda: requests.popleft() if requests else None, ...)
        self._results: Iterator[Any] = fetching.start(engine)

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
        new_reader: Callable[[int], Reader],
        new_engine: Callable[[Reader], Any],
    ) -> None:
        self._turns = {
            rank: sorted(
                (points[s][0] if s in points else 0, s) for s in shards if s not in points or points[s][1] is not None
            )
            for rank, shards in shards_of.items()
        }
        live = sorted(shard for turns in self._turns.values() for _, shard in turns)
        self._get: dict[int, Callable[[int], Labelled | None]] = {}
        for number in range(min(max(workers, 1), len(live))):
            own = live[number :: max(workers, 1)]
            self._get.update(dict.fromkeys(own, _source(own, new_reader(number), new_engine if workers else None)))
        self.waiting: dict[int, deque[Labelled]] = {rank: deque() for rank in shards_of}

    def top_up(self, count: int) -> None:
        for rank, turns in self._turns.items():
            while turns and len(self.waiting[rank]) < count:
                given, shard = heapq.heappop(turns)
                if result := self._get[shard](shard):
                    self.waiting[rank].append(result)
                    if result[1].after[1] is not None:
                        heapq.heappush(turns, (given + 1, shard))


def _source(shards: Sequence[int], reader: Reader, new_engine: Any) -> Callable[[int], Labelled | None]:
    return _Worker(shards, new_engine(reader)).get if new_engine else lambda shard: reader[shard][1]
