"""Reads a map-style dataset: an epoch's order of indices is cut into batches, and workers fetch those.

A sampler's whole order is drawn as the epoch begins, from a stream that all ranks share. If training changes the
sampler in mid-epoch, the checkpoint stores that order. Otherwise a resume draws it again, and raises if it differs.
A batch sampler's batches go to the ranks in turn, and the last ones are halved if the ranks would get unequal numbers.

A sampler counts as endless once it has given a million indices, ten times the dataset's length and twice its own. From
there it is read as needed, and a resume reads it again up to its place.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any, Callable, NamedTuple, cast

from torch.utils import data

from dist_repro.data import contents
from dist_repro.data.batch_plans import BatchPlan, EndlessPlan, Plan, SamplePlan, Slots
from dist_repro.data.passes import History, Pass
from dist_repro.data.position import Position
from dist_repro.data.reader import Batch, Batches, Layout, LoaderState
from dist_repro.data.sharding import Sharding
from dist_repro.errors import ReproError
from dist_repro.process.steps import BatchFingerprints
from dist_repro.rng import derivations
from dist_repro.rng.permutation import Permutation
from dist_repro.state import heap
from dist_repro.torch.data import fetching, samplers, side_effects
from dist_repro.torch.data.reader import Options, TorchReader, start_pass
from dist_repro.torch.virtual.loop import VirtualBatch
from dist_repro.trace import fingerprints


class Order(NamedTuple):
    """How the user asked for the order."""

    shuffle: bool
    sampler: Any
    #: Whether the sampler gives whole batches.
    by_batch: bool


class _Epoch(NamedTuple):
    number: int
    plan: Plan
    #: Of a sampler's order.
    digest: str | None = None
    order: list[object] | None = None
    #: The sampler's attributes just before it gave that order. None for an order from a checkpoint.
    sampler_state: object = None


class _Notes(History, total=False):
    #: If the order is stored: its epoch's number, its digest, and the order packed.
    order: list[Any]
    #: With a batch sampler, how many of the epoch's samples lie before the position.
    samples: int


class IndexedReader(TorchReader):
    def __init__(self, name: str, sharding: Sharding, options: Options, order: Order, *, presharded: bool) -> None:
        if order.sampler is None and not isinstance(options.dataset, Sized):
            raise ReproError(f"{type(options.dataset).__name__} has no __len__. Give it one, or pass a sampler.")
        in_sequence = isinstance(order.sampler, (type(None), data.SequentialSampler, list, tuple, range))
        super().__init__(
            name,
            sharding,
            options,
            shuffled=order.shuffle or not in_sequence,
            presharded=presharded or samplers.knows_ranks(order.sampler),
        )
        self._order = order
        #: Whether each rank has a dataset of its own, whose split need not be the others'.
        self._own_dataset = presharded
        #: With persistent workers, the inner loader between two passes.
        self._idle: data.DataLoader[object] | None = None
        #: An order that has been drawn from the sampler, but not read yet.
        self._drawn: _Epoch | None = None
        #: That of the pass that is being trained on, or is about to be.
        self._current: _Epoch | None = None
        #: The dataset's attributes as the persistent workers got their copies.
        self._copied: object = None
        self._content = contents.fingerprint(options.dataset)
        self._has_drawn = False
        self._cache_finder = side_effects.CacheFinder(self.caches)

    @property
    def draws_here(self) -> bool:  # type: ignore[override]
        return self.options.num_workers == 0

    @property
    def _share(self) -> int:
        """The share whose length is the loader's. Rank 0's is the longest, and virtual ranks stay together."""
        return 0 if self.presharded or self.sharding.virtual else self.sharding.rank

    def reshard(self, sharding: Sharding) -> None:
        super().reshard(sharding)
        self._idle = self._drawn = self._current = None

    @functools.cached_property
    def _split(self) -> str | None:
        return None if self._own_dataset else samplers.split_digest(self.options.dataset, self._order.sampler)

    def user_objects(self) -> Mapping[str, object]:
        return {**super().user_objects(), ".sampler": self._order.sampler}

    def shares_dataset(self) -> bool:
        return super().shares_dataset() and not self._own_dataset

    def content(self) -> str | None:
        return self._content

    def _sampler_state(self) -> object:
        return heap.signature_of({"": self._order.sampler}) if self.passes.managed else {}

    def notes(self) -> _Notes:
        """Add the epoch's order if the sampler has changed since it gave it, and so would not give it again."""
        notes, position = cast(_Notes, self.passes.history()), self.passes.position()
        epoch = next((one for one in (self._current, self._drawn) if one and one.number == position.epoch), None)
        if epoch and epoch.order:
            if epoch.sampler_state != self._sampler_state() and (packed := samplers.pack(epoch.order)) is not None:
                notes["order"] = [epoch.number, epoch.digest, packed]
            if self._order.by_batch:
                notes["samples"] = self._samples_before(epoch)[: position.batches + 1][-1]
        return notes

    def _samples_before(self, epoch: _Epoch) -> list[int]:
        """For each position in an epoch of a batch sampler, how many samples all ranks have had before it."""
        sizes = [len(batch) for batch in cast("list[Sized]", epoch.order)]
        return [0, *itertools.accumulate(sizes)][:: self.shares]

    def load_approximately(self, state: LoaderState, notes: Mapping[str, object]) -> None:
        super().load_approximately(state, notes)
        if "samples" in notes and self._order.by_batch:
            before = self._samples_before(self._epoch(state["epoch"]))
            if before[state["position"] :][:1] != [notes["samples"]]:
                batches = bisect.bisect_right(before, cast(int, notes["samples"])) - 1
                self.passes.load(Position(state["epoch"], batches))

    def load_notes(self, notes: Mapping[str, object], *, same_layout: bool) -> None:
        super().load_notes(notes, same_layout=same_layout)
        self._drawn = self._current = None
        if same_layout and "order" in notes:
            number, digest, packed = cast(_Notes, notes)["order"]
            self._drawn = self._planned(number, samplers.unpack(packed))._replace(digest=digest)

    def layout(self) -> Layout:
        dataset = self.options.dataset
        return {
            "dataset length": len(dataset) if isinstance(dataset, Sized) else None,
            "split": self._split,
            **self.common_layout(shuffle=self._order.shuffle, sampler=self._order.sampler),
        }

    def length(self) -> int:
        indices = self.options.dataset if self._order.sampler is None else self._order.sampler
        if self._order.by_batch or not isinstance(indices, Sized):
            plan = self._epoch(self.passes.epoch).plan
            if isinstance(plan, EndlessPlan):  # as in a stock loader, the sampler's length counts if it has one
                return -(-len(indices) // self.shares)
            return plan.length(self._share)
        return self._sample_plan(None, len(indices)).length(self._share)

    def _sample_plan(self, order: Permutation | list[object] | None, size: int) -> Plan:
        options = self.options
        slots = Slots(size, options.batch_size or 1, self.shares, drop_last=options.drop_last, pad=options.pad)
        return SamplePlan(order, size, slots, self.shares)

    def _epoch(self, number: int) -> _Epoch:
        stream, sampler = derivations.order(self.seed, self.name, number), self._order.sampler
        if sampler is None:
            size = len(self.options.dataset)
            shuffle = Permutation(stream, size) if self._order.shuffle else None
            return _Epoch(number, self._sample_plan(shuffle, size))
        if self._drawn is None or self._drawn.number != number:  # `length` may have drawn it already
            samplers.set_epoch(sampler, number)
            before = self._sampler_state()
            order = samplers.draw(sampler, stream, self.options.dataset, batches=self._order.by_batch)
            if isinstance(sampler, Iterator) and self._has_drawn and not order:
                raise ReproError("The sampler is an iterator that can be read only once. Make __iter__ start it again.")
            self._has_drawn |= bool(order)
            self._drawn = self._planned(number, order)._replace(sampler_state=before)
        return self._drawn

    def _planned(self, number: int, order: list[Any]) -> _Epoch:
        plan: Plan
        if rest := getattr(order, "rest", None):
            size = None if self._order.by_batch else self.options.batch_size or 1
            plan = EndlessPlan(itertools.chain(order, rest), size, self.shares, len(self.sharding.ranks))
            return _Epoch(number, plan, samplers.digest(order))
        if self._order.by_batch:
            drop_last = getattr(self._order.sampler, "drop_last", False)
            plan = BatchPlan(order, self.shares, drop_last=drop_last, pad=self.options.pad)
        else:
            plan = self._sample_plan(order, len(order))
        return _Epoch(number, plan, samplers.digest(order), order)

    def open(self) -> tuple[Pass, Batches]:
        start = self.passes.next_start()
        if start.batches and self._current and self._current.order and self._current.number == start.epoch:
            epoch = self._current  # a pass that was interrupted goes on in its order
        else:
            epoch = self._epoch(start.epoch)
        self._drawn = None
        if not self.passes.training:
            self._current = epoch
        self.report_padding(epoch.plan.padding)
        current = self.passes.open(epoch.plan.length(self._share), epoch.digest)
        return current, self._batches(epoch.plan, current.start)

    def _batches(self, plan: Plan, start: Position) -> Batches:
        if start.batches >= plan.length(self._share):
            return
        if self.options.transport["persistent_workers"]:
            now = heap.signature_of(TorchReader.user_objects(self))
            if now != self._copied:  # the workers have old copies of the dataset, so new ones take their place
                self._idle, self._copied = None, now
        # A pass that opens beside another, such as a peek, must not take over that one's workers.
        inner, self._idle = self._new_inner_loader() if self._idle is None else self._idle, None
        try:
            fetched = start_pass(inner, self._requests(plan, start))
            if self.sharding.virtual:
                yield from self._grouped(fetched, plan, start)
            else:
                for result in fetched:
                    yield Batch(result.batch, self._fingerprints({None: result}))
        finally:
            if inner.persistent_workers:
                self._idle = inner

    def _new_inner_loader(self) -> data.DataLoader[object]:
        options = self.options
        batched = self._order.by_batch or options.batch_size is not None
        fetcher = fetching.Fetcher(options.dataset, options.collate_fn, options.worker_init_fn, batched=batched)
        if self.passes.managed and not options.num_workers:
            fetcher.cache_finder = self._cache_finder
        return self.inner_loader(fetcher)

    def _requests(self, plan: Plan, start: Position) -> Callable[[], Iterator[fetching.Request]]:
        # The inner loader must not refer to this reader: workers that the cycle collector finds are slow to stop.
        ranks, passes = self.sharding.ranks, self.passes
        streams = [derivations.batches(self.seed, self.name, start.epoch, rank) for rank in ranks]
        shares = [0 if self.presharded else rank for rank in ranks]

        def requests() -> Iterator[fetching.Request]:
            rounds = itertools.zip_longest(*(plan.batches(share, start.batches) for share in shares))
            for number, batches in enumerate(rounds, start.batches):
                for stream, indices in zip(streams, batches):
                    if indices is not None:
                        yield fetching.Request(derivations.batch(stream, number), indices, passes.traced)

        return requests

    def _grouped(self, fetched: Iterator[fetching.Result], plan: Plan, start: Position) -> Batches:
        lengths = {rank: plan.length(rank) for rank in self.sharding.ranks}
        for number in range(start.batches, plan.length(0)):
            parts = {rank: next(fetched) for rank, length in lengths.items() if number < length}
            batch = VirtualBatch(self.sharding.world_size, {rank: result.batch for rank, result in parts.items()})
            yield Batch(batch, self._fingerprints(parts))
        next(fetched, None)  # lets the inner loader see its end, and stop its workers

    def _fingerprints(self, results: Mapping[Any, fetching.Result]) -> BatchFingerprints:
        """Return the batches' fingerprints by rank. One that was prefetched before the `Run` was made gets it here."""
        for result in results.values():
            if result.changed:
                raise ReproError(
                    f"Fetching changes {', '.join(result.changed[:4])} in the workers of loader {self.name!r}, and "
                    "that changes the batches. Each worker has a copy of its own, so they depend on the number of "
                    "workers, and a resume is not exact. Derive the value from the index or the epoch, change it in "
                    "the training loop, or pass num_workers=0."
                )
        return {
            rank: result.fingerprint or fingerprints.of(result.batch)
            for rank, result in results.items()
            if result.fingerprint or self.passes.traced
        }
