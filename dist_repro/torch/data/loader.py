"""A DataLoader whose batches are a pure function of the seed, the epoch, the position and the rank."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils import data

from dist_repro.cluster import reduction_tree
from dist_repro.data import cycling
from dist_repro.data.batch_plans import BatchPlan, Plan, SamplePlan, Slots
from dist_repro.data.position import BatchFingerprints
from dist_repro.data.resumable import Source
from dist_repro.errors import ReproError
from dist_repro.job import current as current_job
from dist_repro.process import verify_plan
from dist_repro.process.progress import progress
from dist_repro.rng import keys
from dist_repro.rng.permutation import Permutation
from dist_repro.startup.initialization import check_rank
from dist_repro.torch.data import fetching, samplers
from dist_repro.torch.data.iterable.reader import Consumer, Feed
from dist_repro.torch.virtual.batch import VirtualBatch
from dist_repro.trace import fingerprints

T_co = TypeVar("T_co", covariant=True)

#: The stock loader's arguments that decide how batches travel, and not what is in them.
_TRANSPORT = (
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


class DataLoader(Source, data.DataLoader[T_co]):
    """The stock loader's arguments, with sharding built in and a position that a `Run` can restore.

    Batches do not depend on workers or prefetching, and iterating leaves the global generators alone.
    The order comes from the global seed, so `generator` is not used.

    Args:
        name: Keys the order and the augmentation. Two shuffled loaders of one run need different ones.
        shard: False gives every rank all the data.
        rank: With `world_size`, this process's share, in place of its place in the job.
        pad: Where the ranks cannot get as many batches without repeating samples, whether to repeat some.
        virtual_ranks: Shard for this many virtual ranks. Each item is then for `VirtualRanks.each`.
        shards: Into how many logical shards an iterable dataset is cut, over all ranks.
        presharded: The dataset or sampler gives only this rank's share already.
    """

    #: Accelerate's `prepare` hands back a loader that has this, and does not shard it a second time.
    _is_accelerate_prepared = True

    def __init__(
        self,
        dataset: Any,
        *args: Any,
        name: str = "data",
        shard: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
        virtual_ranks: int | None = None,
        shards: int | None = None,
        presharded: bool = False,
        **kwargs: Any,
    ) -> None:
        check_rank()
        self._is_stream = streams = isinstance(dataset, data.IterableDataset)
        if not streams and not hasattr(dataset, "__getitem__"):
            raise ReproError(
                f"{type(dataset).__name__} is no dataset. Give it __getitem__ and __len__, or derive it from "
                "torch.utils.data.IterableDataset."
            )
        if shards is not None and not streams:
            raise ReproError("shards= is for iterable datasets. A map-style one needs none: leave it out.")
        try:
            given = inspect.signature(data.DataLoader).bind(dataset, *args, **kwargs).arguments
            data.DataLoader.__init__(self, dataset, *args, **kwargs)
        except (TypeError, ValueError) as error:
            raise ReproError(f"The loader's arguments are not valid: {error}. See torch's DataLoader.") from error
        if not given.get("in_order", True):
            raise ReproError("in_order=False makes the order of batches depend on timing. Leave it out.")

        if (plan := verify_plan.current()) and plan.workers is not None:
            self._set_workers(plan.workers)

        self._shuffle = bool(given.get("shuffle"))
        self._by_batch = given.get("batch_sampler") is not None
        self._given_sampler = given.get("batch_sampler" if self._by_batch else "sampler")
        self._pad = pad
        #: Whether each rank has a dataset of its own, whose split need not be the others'.
        self._own_dataset = presharded
        if self._given_sampler is None and not streams and not hasattr(dataset, "__len__"):
            raise ReproError(f"{type(dataset).__name__} has no __len__. Give it one, or pass a sampler.")
        random_order = self._shuffle or not isinstance(
            self._given_sampler, (type(None), data.SequentialSampler, list, tuple, range)
        )
        self._place(name, shuffled=random_order, shard=shard, rank=rank, world_size=world_size)
        self._feed = Feed(dataset, shards, presharded=presharded) if streams else None
        # A sampler or a stream that knows ranks has taken this rank's share already.
        self._presharded = (
            self._feed.splitter.presharded if self._feed else presharded or samplers.knows_ranks(self._given_sampler)
        )
        if virtual_ranks is not None and (self._presharded or not self._spans_job):
            raise ReproError(
                "virtual_ranks= shards the data itself. Leave out shard=, rank=, and any sampler or dataset that "
                "takes a rank's share."
            )
        self._virtual_ranks = virtual_ranks
        self._take_share()

    def _take_share(self) -> None:
        #: The ranks whose batches this process fetches.
        self._ranks = reduction_tree.leaf(self._rank)
        if self._virtual_ranks is not None:
            self._ranks = reduction_tree.share(self._virtual_ranks, self._rank, self._world_size)
            self._virtual_ranks = self._world_size = int(self._virtual_ranks)
        self._shares = 1 if self._presharded else self._world_size
        #: The share whose length is the loader's. Rank 0's is the longest, and virtual ranks stay together.
        self._share = 0 if self._presharded or self._virtual_ranks else self._rank
        self._idle_engine: data.DataLoader[Any] | None = None
        self._drawn: tuple[int, Plan, str] | None = None

    def _follow_job(self) -> None:
        """For a trainer that starts its ranks after the script has made the loader."""
        job = current_job()
        if self._spans_job and not self._virtual_ranks and (self._rank, self._world_size) != (job.rank, job.world_size):
            self._seed, self._rank, self._world_size = job.seed, job.rank, job.world_size
            self._take_share()

    def _set_workers(self, count: int) -> None:
        # The stock loader refuses to change these, and refuses most of them without workers.
        alone = {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
        vars(self).update({"prefetch_factor": self.prefetch_factor or 2} if count else alone, num_workers=count)
        if not count:
            self.multiprocessing_context = None

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        if self._feed:
            return self._feed.length(self._consumer())
        if self._by_batch or not hasattr(self.sampler, "__len__"):
            return self._plan(self.epoch)[0].length(self._share)
        size = len(self.sampler)  # type: ignore[arg-type]
        return SamplePlan(None, size, self._slots(size), self._shares).length(self._share)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return cycling.watched(self._read_stream(self._feed) if self._feed else self._read_by_index(), self._cursor)

    def _consumer(self) -> Consumer:
        return Consumer(
            name=self._cursor.name,
            dataset=self.dataset,
            batch_size=self.batch_size,
            drop_last=bool(self.drop_last),
            pad=self._pad,
            collate_fn=self.collate_fn,
            num_workers=self.num_workers,
            worker_init_fn=self.worker_init_fn,
            ranks=self._ranks,
            world_size=self._world_size,
            virtual=self._virtual_ranks is not None,
        )

    def _read_stream(self, feed: Feed) -> Iterator[Any]:
        cursor = self._cursor
        epoch, bookmark = cursor.next_start()[0], cursor.next_order()
        current, exhausted = cursor.open(sys.maxsize, bookmark), False
        try:
            cursor.check_thread(draws_here=True)
            stream = self._key("stream", epoch, self._rank if self._presharded else -1)
            new_engine = functools.partial(self._engine, num_workers=1, persistent_workers=False)
            rounds = feed.rounds(self._consumer(), epoch, stream, bookmark, new_engine, self._report_padding)
            for parts, reached, last in rounds:
                if not parts and not self._virtual_ranks:
                    break  # with pad=False, the last round may have nothing for this rank
                current.reached = reached
                current.length = current.taken + 1 if last else current.length
                cursor.take(current, _marks(parts if self._virtual_ranks else {None: parts[self._rank]}))
                batches = {rank: batch for rank, (batch, _) in parts.items()}
                yield VirtualBatch(self._world_size, batches) if self._virtual_ranks else batches[self._rank]
                cursor.check_thread(draws_here=True)
            exhausted = True
        finally:
            cursor.close(current, exhausted=exhausted)

    def _read_by_index(self) -> Iterator[Any]:
        cursor = self._cursor
        epoch, start = cursor.next_start()
        plan, order = self._plan(epoch)
        self._drawn = None
        self._report_padding(plan.padding)
        current = cursor.open(plan.length(self._share), order)
        # A pass that opens beside another, such as a peek, must not take over that one's workers.
        engine = self._new_engine() if self._idle_engine is None else self._idle_engine
        self._idle_engine = None
        exhausted = False
        try:
            cursor.check_thread(draws_here=self.num_workers == 0)
            if start < current.length:
                for batch, batch_marks in self._start(engine, plan, epoch, start):
                    cursor.take(current, batch_marks)
                    yield batch
                    cursor.check_thread(draws_here=self.num_workers == 0)
            exhausted = True
        finally:
            if self.persistent_workers:
                self._idle_engine = engine
            cursor.close(current, exhausted=exhausted)

    def _start(self, engine: Any, plan: Plan, epoch: int, start: int) -> Iterator[tuple[Any, BatchFingerprints]]:
        # The engine must not refer to this loader: workers that the cycle collector finds are slow to stop.
        streams = {rank: self._key("batches", epoch, rank) for rank in self._ranks}
        shares = {rank: 0 if self._presharded else rank for rank in self._ranks}

        def requests() -> Iterator[fetching.Request]:
            rounds = itertools.zip_longest(*(plan.batches(share, start) for share in shares.values()))
            for position, batches in enumerate(rounds, start):
                for stream, indices in zip(streams.values(), batches):
                    if indices is not None:
                        yield keys.key(stream, position), indices, progress.traced

        engine.sampler.next_pass = requests
        fetched = fetching.start(engine)
        if self._virtual_ranks is None:
            return ((batch, _marks({None: (batch, mark)})) for batch, mark in fetched)
        return self._grouped(fetched, plan, start)

    def _grouped(
        self, fetched: Iterator[Any], plan: Plan, start: int
    ) -> Iterator[tuple[VirtualBatch, BatchFingerprints]]:
        lengths = {rank: plan.length(rank) for rank in self._ranks}
        for position in range(start, plan.length(0)):
            parts = {rank: next(fetched) for rank in self._ranks if position < lengths[rank]}
            yield VirtualBatch(self._world_size, {rank: batch for rank, (batch, _) in parts.items()}), _marks(parts)
        next(fetched, None)  # lets the engine see its end, and stop its workers

    def _new_engine(self) -> data.DataLoader[Any]:
        batched = self._by_batch or self.batch_size is not None
        return self._engine(fetching.Fetcher(self.dataset, self.collate_fn, self.worker_init_fn, batched=batched))

    def _engine(self, worker: fetching.Worker, **changes: Any) -> data.DataLoader[Any]:
        """A stock loader that runs the workers. Its own generator keeps it off the global one."""
        return data.DataLoader(
            worker,
            batch_size=None,
            sampler=fetching.Requests(),
            collate_fn=fetching.unchanged,
            worker_init_fn=fetching.start_worker,
            generator=torch.Generator().manual_seed(keys.integer(self._key("workers", self._rank), 63)),
            **{**{name: getattr(self, name) for name in _TRANSPORT}, **changes},
        )

    def _slots(self, size: int) -> Slots:
        return Slots(size, self.batch_size or 1, self._shares, drop_last=self.drop_last, pad=self._pad)

    def _plan(self, epoch: int) -> tuple[Plan, str | None]:
        """The epoch's batches and, if they come from a sampler, a digest of its order."""
        stream = self._key("order", epoch)
        sampler = self._given_sampler
        if sampler is None:
            size = len(self.dataset)  # type: ignore[arg-type]
            shuffle = Permutation(stream, size) if self._shuffle else None
            return SamplePlan(shuffle, size, self._slots(size), self._shares), None
        if self._drawn is None or self._drawn[0] != epoch:  # `len` may have drawn it already
            order = samplers.draw(sampler, epoch, stream, batches=self._by_batch)
            plan: Plan
            if self._by_batch:
                plan = BatchPlan(order, self._shares, drop_last=getattr(sampler, "drop_last", False), pad=self._pad)
            else:
                plan = SamplePlan(order, len(order), self._slots(len(order)), self._shares)
            self._drawn = epoch, plan, samplers.digest(order)
        return self._drawn[1:]

    @functools.cached_property
    def _split(self) -> str:
        return samplers.split_digest(self.dataset, self._given_sampler)

    def _layout(self) -> dict[str, Any]:
        sampler = self._given_sampler
        if self._feed:
            contents = self._feed.layout(self._consumer())
        else:
            length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
            contents = {"dataset length": length, "split": None if self._own_dataset else self._split}
        return {
            **contents,
            "name": self._cursor.name,
            "shuffle": self._shuffle,
            "sampler": None if sampler is None else type(sampler).__name__,
            "batch_size": self.batch_size,
            "drop_last": bool(self.drop_last),
            "pad": bool(self._pad),
            "world_size": self._world_size,
        }

    def _load_approximately(self, state: Mapping[str, Any]) -> None:
        if not self._feed:
            super()._load_approximately(state)
        elif state["layout"] == self._layout():
            self._cursor.load(state["epoch"], state["position"], self._feed.unchecked(state["order"]))
        else:  # other shards hold other items, so no place in the epoch corresponds
            self._cursor.load(state["epoch"], 0, None)


def _marks(parts: Mapping[Any, tuple[Any, fingerprints.Fingerprint | None]]) -> BatchFingerprints:
    """A batch that was prefetched before the `Run` was made has none yet."""
    return {rank: mark or fingerprints.of(batch) for rank, (batch, mark) in parts.items()} if progress.traced else {}
