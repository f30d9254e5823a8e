"""One pass over an iterable dataset, in rounds that give each rank one batch."""

from __future__ import annotations

import heapq
import itertools
import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple, TypedDict, TypeVar

from torch.utils import data

from dist_repro.data import rebalancing
from dist_repro.errors import ReproError
from dist_repro.rng import dataset_generators, derivations
from dist_repro.startup.initialization import cluster
from dist_repro.state.agreement import OWN_SHARE
from dist_repro.torch.data.iterable.shards import Epoch, Labelled, Point, ShardReader
from dist_repro.torch.data.reader import TorchReader, one_thread, start_pass
from dist_repro.trace import fingerprints

Key = TypeVar("Key")

#: One rank's batch, and its fingerprint.
Part = tuple[object, fingerprints.Fingerprint]


class StoredBookmark(TypedDict):
    """A `Bookmark` as a checkpoint holds it, with each point as a list."""

    points: dict[int, list[Any]]
    skip: int


class Bookmark(NamedTuple):
    """What a resume needs to go on after a round."""

    #: By shard. One that has not been read yet has none.
    points: dict[int, Point]
    #: How many of the epoch's last rounds, which are all made from the same points, have been handed out.
    skip: int

    @classmethod
    def parse(cls, stored: StoredBookmark | None) -> Bookmark:
        if not stored:
            return cls({}, 0)
        return cls({shard: Point(*point) for shard, point in stored["points"].items()}, stored["skip"])

    def stored(self) -> StoredBookmark:
        return {"points": {shard: list(point) for shard, point in self.points.items()}, "skip": self.skip}

    def unchecked(self) -> Bookmark:
        """The same place, whatever data is there now."""
        return self._replace(points={s: Point(p.batches_read, p.upcoming and "") for s, p in self.points.items()})


class Round(NamedTuple):
    parts: dict[int, Part]
    bookmark: Bookmark
    last: bool


class _Worker:
    """One worker's shards. Its results come in the order of the requests, and wait here until they are wanted."""

    def __init__(self, shards: Sequence[int], inner: data.DataLoader[object]) -> None:
        self._requests = requests = deque([*shards, *shards])
        self._arrived: dict[int, deque[Labelled | None]] = {shard: deque() for shard in shards}
        # The inner loader wants a request whenever it hands over a result. It must not refer to this object.
        self._results = start_pass(inner, lambda: iter(lambda: requests.popleft() if requests else None, ...))

    def get(self, shard: int) -> Labelled | None:
        self._requests.append(shard)
        while not self._arrived[shard]:
            index, result = next(self._results)
            if index is not None:
                self._arrived[index].append(result)
        return self._arrived[shard].popleft()


class _RankQueues:
    """A queue of batches for each of this process's ranks, fetched from its shards by whichever workers there are.

    A rank takes its shards in turn: always from the one that has given the fewest batches.
    """

    def __init__(self, reader: TorchReader, epoch: Epoch, points: dict[int, Point]) -> None:
        shards_of = {
            rank: range(0 if reader.presharded else rank, epoch.shards, reader.shares) for rank in reader.sharding.ranks
        }
        start = Point(0, "")
        self._turns = {
            rank: sorted(
                (point.batches_read, s) for s in shards if (point := points.get(s, start)).upcoming is not None
            )
            for rank, shards in shards_of.items()
        }
        live = sorted(shard for turns in self._turns.values() for _, shard in turns)
        self._get: dict[int, Callable[[int], Labelled | None]] = {}
        workers = max(reader.options.num_workers, 1)
        for number in range(min(workers, len(live))):
            own, source = live[number::workers], ShardReader(epoch, points, reader.options.worker_init_fn, number)
            get: Callable[[int], Labelled | None] = source.get
            if reader.options.num_workers:
                get = _Worker(own, reader.inner_loader(source, num_workers=1, persistent_workers=False)).get
            self._get.update(dict.fromkeys(own, get))
        self.waiting: dict[int, deque[Labelled]] = {rank: deque() for rank in shards_of}

    def top_up(self, count: int) -> None:
        for rank, turns in self._turns.items():
            while turns and len(self.waiting[rank]) < count:
                given, shard = heapq.heappop(turns)
                if result := self._get[shard](shard):
                    self.waiting[rank].append(result)
                    if result.label.after.upcoming is not None:
                        heapq.heappush(turns, (given + 1, shard))


def _joined(reports: list[list[Any]]) -> list[object]:
    if len({digest for digest, _ in reports}) > 1:
        raise ReproError(f"The ranks' iterable datasets begin with different items. {OWN_SHARE}")
    return [rank for _, ranks in reports for rank in ranks]


class Rounds:
    """Collective, if other processes read too. They meet every few rounds, and in each once a rank runs low."""

    def __init__(self, reader: TorchReader, epoch: Epoch, start: Bookmark) -> None:
        self._reader, self._epoch, self._skip = reader, epoch, start.skip
        self._queues = _RankQueues(reader, epoch, start.points)
        self._ranks = ranks = reader.sharding.world_size
        self._cluster = cluster() if len(reader.sharding.ranks) < ranks else None
        self._limit = rebalancing.lookahead(ranks, epoch.shards * ranks if reader.presharded else epoch.shards)
        self._points = dict(start.points)
        self._call = f"Reading loader {reader.name!r}"
        #: For every rank, the shard and point of each batch that it was last seen to have waiting.
        self._known: dict[int, deque[tuple[int, Point]]] = {}
        self._failure: Exception | None = None

    def _top_up(self, limit: int) -> None:
        """An error waits for the next meeting, which brings it to all ranks."""
        try:
            if self._failure is None:
                self._queues.top_up(limit)
        except Exception as error:
            if self._cluster is None:
                raise
            self._failure = error

    def _meet(self, limit: int) -> dict[int, int]:
        """How many batches each rank has left, up to a limit that is raised until the end can be told."""

        def report() -> list[Any]:
            self._top_up(limit)
            if self._failure is not None:
                raise self._failure
            waiting = self._queues.waiting.items()
            ranks = [
                [rank, [[label.shard, label.after.batches_read, label.after.upcoming] for _, label in queue][:limit]]
                for rank, queue in waiting
            ]
            return [self._reader.presharded or self._epoch.splitter.digest, ranks]

        found = self._cluster.agree(self._call, report, _joined) if self._cluster else report()[1]
        self._known = {rank: deque((shard, Point(n, digest)) for shard, n, digest in queue) for rank, queue in found}
        if len(self._known) != self._ranks:
            raise ReproError(
                f"Loader {self._reader.name!r} reads an iterable dataset, so every rank= up to world_size= must "
                "read it."
            )
        known = {rank: len(self._known[rank]) for rank in sorted(self._known)}
        return self._meet(2 * limit) if rebalancing.is_the_end(known) and limit in known.values() else known

    def _take(self, rank: int) -> Labelled | None:
        """None for another process's rank."""
        shard, point = self._known[rank].popleft()
        taken = self._queues.waiting[rank].popleft() if rank in self._queues.waiting else None
        if taken or not self._reader.presharded:
            self._points[shard] = taken.label.after if taken else point
        return taken

    def _pool(self, mine: dict[Key, Labelled]) -> dict[Key, Labelled]:
        """Batches travel between ranks as they do from a worker: pickled."""
        if self._cluster is None:
            return mine
        transport = self._cluster.transport
        packed = self._cluster.together(self._call, lambda: pickle.dumps(mine))
        parts = pickle.loads(transport.broadcast(pickle.dumps(list(map(bytes, transport.gather(packed)))), 0))
        return {key: value for part in parts for key, value in pickle.loads(part).items()}

    def _bookmark(self, skip: int = 0) -> Bookmark:
        return Bookmark(dict(self._points), skip)

    def __iter__(self) -> Iterator[Round]:
        while not rebalancing.is_the_end(known := self._meet(self._limit)):
            received: dict[int, Labelled] = {}
            if transfers := rebalancing.transfers(known):
                received = self._pool(
                    {receiver: taken for donor, receiver in transfers if (taken := self._take(donor))}
                )
            # While every rank has two batches, the end cannot be near.
            for _ in range(max(1, min(known.values()) - 1)):
                both = {rank: received.get(rank) or self._take(rank) for rank in known}
                parts = {
                    rank: (taken.batch, taken.label.fingerprint)
                    for rank in self._queues.waiting
                    if (taken := both[rank])
                }
                yield Round(parts, self._bookmark(), last=False)
                self._top_up(self._limit)
        yield from self._finish()

    def _finish(self) -> Iterator[Round]:
        """The last rounds are made again at a resume, from the points before them."""
        ranks = self._ranks
        mine = {(turn, rank): b for rank, queue in self._queues.waiting.items() for turn, b in enumerate(queue)}
        parts = self._even_out([batch for _, batch in sorted(self._pool(mine).items(), key=lambda item: item[0])])
        count = -(-len(parts) // ranks)
        for number in range(self._skip, count):
            own = {rank: parts[slot] for rank in self._queues.waiting if (slot := number * ranks + rank) < len(parts)}
            yield Round(own, self._bookmark(number + 1), last=number + 1 == count)

    def _even_out(self, left: list[Labelled]) -> list[Part]:
        """Make whole rounds of the last batches, by cutting them smaller and, failing that, by repeating items."""
        parts, missing = [(batch, label.fingerprint) for batch, label in left], -len(left) % self._ranks
        if self._epoch.drop_last or not missing:
            return parts[: len(parts) - len(parts) % self._ranks]
        whole = [part for part, (_, label) in zip(parts, left) if label.items is None]
        items, slots = [item for _, label in left for item in label.items or ()], len(left) + missing - len(whole)
        padding = max(0, slots - len(items)) if self._reader.options.pad else 0
        repeats: list[Any] = list(itertools.islice(itertools.cycle(items or parts), padding))
        self._reader.report_padding(len(repeats))
        if not items:
            return parts + repeats
        return whole + [self._collate(*cut) for cut in enumerate(rebalancing.spread(items + repeats, slots)) if cut[1]]

    def _collate(self, index: int, items: Sequence[object]) -> Part:
        generators = dataset_generators.find(collate_fn=self._epoch.collate_fn)
        with one_thread(), dataset_generators.preserved(generators):
            dataset_generators.rekey(generators, derivations.recut_batch(self._epoch.stream, self._reader.name, index))
            batch = self._epoch.collate_fn(list(items))
        return batch, fingerprints.of(batch)
