"""One pass over an iterable dataset, in rounds that give each rank one batch."""

from __future__ import annotations

import itertools
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

from dist_repro.cluster.group import Cluster
from dist_repro.data import rebalancing
from dist_repro.errors import ReproError
from dist_repro.rng import dataset_generators, derivations
from dist_repro.state.agreement import OWN_SHARE
from dist_repro.torch.data import fetching
from dist_repro.torch.data.iterable.rank_queues import RankQueues
from dist_repro.torch.data.iterable.shards import Epoch, Labelled, Point
from dist_repro.trace import fingerprints

#: By rank, a batch and its fingerprint.
Parts = dict[int, tuple[Any, fingerprints.Fingerprint]]


class Bookmark(NamedTuple):
    """What a resume needs to go on after a round."""

    #: By shard. One that has not been read yet has none.
    points: dict[int, Point]
    #: How many of the epoch's last rounds, which are all made from the same points, have been handed out.
    skip: int

    @classmethod
    def parse(cls, stored: Any) -> Bookmark:
        if not stored:
            return cls({}, 0)
        return cls({shard: Point(*point) for shard, point in stored["points"].items()}, stored["skip"])

    def stored(self) -> dict[str, Any]:
        return {"points": {shard: list(point) for shard, point in self.points.items()}, "skip": self.skip}

    def unchecked(self) -> Bookmark:
        """The same place, whatever data is there now."""
        return self._replace(points={s: Point(p.batches_read, p.upcoming and "") for s, p in self.points.items()})


class Round(NamedTuple):
    parts: Parts
    bookmark: Bookmark
    last: bool


class Rules(NamedTuple):
    name: str
    world_size: int
    #: The shards of all ranks together.
    shards: int
    pad: bool
    report_padding: Callable[[int], None]


def _joined(reports: list[list[Any]]) -> list[Any]:
    if len({digest for digest, _ in reports}) > 1:
        raise ReproError(f"The ranks' iterable datasets begin with different items. {OWN_SHARE}")
    return [rank for _, ranks in reports for rank in ranks]


class Rounds:
    """Collective, if there is a cluster. Processes meet every few rounds, and in each once a rank runs low."""

    def __init__(
        self, cluster: Cluster | None, epoch: Epoch, rules: Rules, queues: RankQueues, start: Bookmark
    ) -> None:
        self._cluster, self._epoch, self._rules, self._queues, self._skip = cluster, epoch, rules, queues, start.skip
        self._limit = rebalancing.lookahead(rules.world_size, rules.shards)
        self._points = dict(start.points)
        self._call = f"Reading loader {rules.name!r}"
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
            return [self._epoch.splitter.presharded or self._epoch.splitter.digest, ranks]

        found = self._cluster.agree(self._call, report, _joined) if self._cluster else report()[1]
        self._known = {rank: deque((shard, Point(n, digest)) for shard, n, digest in queue) for rank, queue in found}
        if len(self._known) != self._rules.world_size:
            raise ReproError(
                f"Loader {self._rules.name!r} reads an iterable dataset, so every rank= up to world_size= must read it."
            )
        known = {rank: len(self._known[rank]) for rank in sorted(self._known)}
        return self._meet(2 * limit) if rebalancing.is_the_end(known) and limit in known.values() else known

    def _take(self, rank: int) -> Labelled | None:
        """None for another process's rank."""
        shard, point = self._known[rank].popleft()
        taken = self._queues.waiting[rank].popleft() if rank in self._queues.waiting else None
        if taken or not self._epoch.splitter.presharded:
            self._points[shard] = taken.label.after if taken else point
        return taken

    def _pool(self, mine: dict[Any, Labelled]) -> dict[Any, Labelled]:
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
        ranks = self._rules.world_size
        mine = {(turn, rank): b for rank, queue in self._queues.waiting.items() for turn, b in enumerate(queue)}
        parts = self._even_out([batch for _, batch in sorted(self._pool(mine).items(), key=lambda item: item[0])])
        count = -(-len(parts) // ranks)
        for number in range(self._skip, count):
            own = {rank: parts[slot] for rank in self._queues.waiting if (slot := number * ranks + rank) < len(parts)}
            yield Round(own, self._bookmark(number + 1), last=number + 1 == count)

    def _even_out(self, left: list[Labelled]) -> list[tuple[Any, fingerprints.Fingerprint]]:
        """Make whole rounds of the last batches, by cutting them smaller and, failing that, by repeating items."""
        parts, missing = [(batch, label.fingerprint) for batch, label in left], -len(left) % self._rules.world_size
        if self._epoch.drop_last or not missing:
            return parts[: len(parts) - len(parts) % self._rules.world_size]
        whole = [part for part, (_, label) in zip(parts, left) if label.items is None]
        items, slots = [item for _, label in left for item in label.items or ()], len(left) + missing - len(whole)
        padding = max(0, slots - len(items)) if self._rules.pad else 0
        repeats = list(itertools.islice(itertools.cycle(items or parts), padding))
        self._rules.report_padding(len(repeats))
        if not items:
            return parts + repeats
        return whole + [self._collate(*cut) for cut in enumerate(rebalancing.spread(items + repeats, slots)) if cut[1]]

    def _collate(self, index: int, items: Any) -> tuple[Any, fingerprints.Fingerprint]:
        generators = dataset_generators.find(collate_fn=self._epoch.collate_fn)
        with fetching.one_thread(), dataset_generators.preserved(generators):
            dataset_generators.rekey(generators, derivations.recut_batch(self._epoch.stream, self._rules.name, index))
            batch = self._epoch.collate_fn(list(items))
        return batch, fingerprints.of(batch)
