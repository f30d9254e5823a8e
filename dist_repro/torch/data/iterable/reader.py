"""What our loader does with an iterable dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any, Callable, NamedTuple

from dist_repro.errors import ReproError, check_integer
from dist_repro.frameworks import is_instance
from dist_repro.job import current
from dist_repro.startup.initialization import cluster
from dist_repro.torch.data.iterable.hugging_face import HuggingFaceSplitter
from dist_repro.torch.data.iterable.rank_queues import RankQueues
from dist_repro.torch.data.iterable.rounds import Round, Rounds, Rules
from dist_repro.torch.data.iterable.shards import Epoch, Reader
from dist_repro.torch.data.iterable.splitting import Splitter
from dist_repro.torch.data.iterable.web_dataset import WebDatasetSplitter


class Consumer(NamedTuple):
    """How a loader is set up at the moment. Users may change some of it between passes."""

    name: str
    dataset: Any
    batch_size: int | None
    drop_last: bool
    pad: bool
    collate_fn: Callable[[Any], Any]
    num_workers: int
    worker_init_fn: Callable[[int], None] | None
    #: This process's ranks, of `world_size`.
    ranks: range
    world_size: int
    virtual: bool


def _splitter_for(dataset: Any) -> Splitter:
    if is_instance(dataset, "datasets", "IterableDataset"):
        return HuggingFaceSplitter(dataset)
    if is_instance(dataset, "webdataset", "DataPipeline"):
        return WebDatasetSplitter(dataset)
    return Splitter(dataset)


class Feed:
    """It keeps no reference to the loader, whose workers should stop as soon as that is dropped."""

    def __init__(self, dataset: Any, shards: int | None, *, presharded: bool) -> None:
        self.splitter = _splitter_for(dataset)
        self.splitter.presharded |= presharded
        self._wanted = None if shards is None else check_integer("shards", shards, 1)
        limit = self.splitter.limit
        if self._wanted and limit and 1 < limit < self._wanted:
            raise ReproError(f"shards={shards} is more than the {limit} files that the dataset has. Pass at most that.")

    def _count(self, loader: Consumer) -> tuple[int, bool]:
        """The number of shards, and whether that comes from the number of workers."""
        ranks = 1 if self.splitter.presharded else loader.world_size
        fixed = 1 if self.splitter.limit == 1 else self._wanted or self.splitter.default_count(ranks)
        return fixed or ranks * max(1, loader.num_workers), not fixed

    def layout(self, loader: Consumer) -> dict[str, Any]:
        count, by_workers = self._count(loader)
        workers = {"num_workers (part of the order unless shards= is passed)": max(1, loader.num_workers)}
        start = None if self.splitter.presharded else self.splitter.digest
        return {"first items": start, **(workers if by_workers else {}), "shards": count}

    def length(self, loader: Consumer) -> int:
        if not isinstance(loader.dataset, Sized) or self._count(loader)[0] > 1 or self.splitter.presharded:
            raise TypeError(
                "A loader over an iterable dataset has a length only if the dataset has one, and is one shard."
            )
        size, per_round = len(loader.dataset), (loader.batch_size or 1) * loader.world_size
        return size // per_round if loader.drop_last else -(-size // per_round)

    @staticmethod
    def unchecked(bookmark: Any) -> Any:
        """The same place, whatever data is there now."""
        points = bookmark["points"].items() if bookmark else ()
        return bookmark and {**bookmark, "points": {s: [n, digest and "", None] for s, (n, digest, _) in points}}

    def rounds(
        self,
        loader: Consumer,
        number: int,
        stream: bytes,
        bookmark: Any,
        new_engine: Callable[[Reader], Any],
        on_padding: Callable[[int], None],
    ) -> Iterator[Round]:
        """Epoch `number` from a bookmark on. `new_engine` makes a stock loader with one worker."""
        count, ranks, presharded = self._count(loader)[0], loader.world_size, self.splitter.presharded
        epoch = Epoch(
            self.splitter,
            number,
            count,
            stream,
            loader.batch_size,
            loader.drop_last,
            loader.collate_fn,
            keep_items=ranks > 1 and loader.batch_size is not None,
            keep_states=not loader.virtual,  # they would differ between processes
        )
        points = bookmark["points"] if bookmark else {}
        shards_of = {rank: range(count) if presharded else range(rank, count, ranks) for rank in loader.ranks}

        def new_reader(worker: int) -> Reader:
            start = loader.worker_init_fn and _Start(loader.worker_init_fn, worker)
            return Reader(epoch, points, loader.dataset, start, show=worker == 0 and current().rank == 0)

        own = RankQueues(shards_of, points, loader.num_workers, new_reader, new_engine)
        rules = Rules(loader.name, ranks, count * ranks if presharded else count, loader.pad, on_padding)
        group = cluster() if len(loader.ranks) < ranks else None
        return iter(Rounds(group, epoch, rules, own, points, bookmark["skip"] if bookmark else 0))


class _Start:
    """Each worker is the only one of its engine, so its number has to be put right."""

    def __init__(self, worker_init_fn: Any, worker: int) -> None:
        self._function, self._worker = worker_init_fn, worker

    def __call__(self, _: int) -> None:
        self._function(self._worker)
