"""Reads an iterable dataset: it is cut into logical shards, whose batches are handed to the ranks in rounds."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sized

from dist_repro.data.passes import Pass
from dist_repro.data.position import Position
from dist_repro.data.reader import Batch, Batches, Layout, LoaderState
from dist_repro.data.sharding import Sharding
from dist_repro.errors import ReproError, check_integer
from dist_repro.rng import derivations
from dist_repro.torch.data.iterable.rounds import Bookmark, Rounds
from dist_repro.torch.data.iterable.shards import Epoch
from dist_repro.torch.data.iterable.splitting import splitter_for
from dist_repro.torch.data.reader import Options, TorchReader
from dist_repro.torch.virtual.loop import VirtualBatch


class IterableReader(TorchReader):
    #: The state holds the dataset's own, which may say the same thing in another way after a resume.
    comparable = False
    draws_here = True

    def __init__(
        self, name: str, sharding: Sharding, options: Options, shards: int | None, *, presharded: bool
    ) -> None:
        self._splitter = splitter_for(options.dataset)
        self._splitter.presharded |= presharded
        super().__init__(name, sharding, options, shuffled=False, presharded=self._splitter.presharded)
        self._wanted = None if shards is None else check_integer("shards", shards, 1)
        limit = self._splitter.limit
        if self._wanted and limit and 1 < limit < self._wanted:
            raise ReproError(f"shards={shards} is more than the {limit} files that the dataset has. Pass at most that.")

    def _fixed_shards(self) -> int | None:
        """None if their number follows that of the workers."""
        return 1 if self._splitter.limit == 1 else self._wanted or self._splitter.default_count(self.shares)

    def _shards(self) -> int:
        return self._fixed_shards() or self.shares * max(1, self.options.num_workers)

    def layout(self) -> Layout:
        found: dict[str, object] = {"first items": None if self.presharded else self._splitter.digest}
        if not self._fixed_shards():
            found["num_workers (part of the order unless shards= is passed)"] = max(1, self.options.num_workers)
        return {**found, "shards": self._shards(), **self.common_layout()}

    def length(self) -> int:
        options = self.options
        if not isinstance(options.dataset, Sized) or self._shards() > 1 or self.presharded:
            raise TypeError(
                "A loader over an iterable dataset has a length only if the dataset has one, and is one shard."
            )
        size, per_round = len(options.dataset), (options.batch_size or 1) * self.sharding.world_size
        return size // per_round if options.drop_last else -(-size // per_round)

    def load_approximately(self, state: LoaderState, notes: Mapping[str, object]) -> None:
        if state["layout"] == self.layout():
            bookmark = state["order"] and Bookmark.parse(state["order"]).unchecked().stored()
            self.passes.load(Position(state["epoch"], state["position"], bookmark))
        else:  # other shards hold other items, so no place in the epoch corresponds
            self.passes.load(Position(state["epoch"]))

    def open(self) -> tuple[Pass, Batches]:
        current = self.passes.open(sys.maxsize, self.passes.next_start().order)
        return current, self._batches(current)

    def _batches(self, current: Pass) -> Batches:
        sharding = self.sharding
        for parts, bookmark, last in Rounds(
            self, self._epoch(current.start.epoch), Bookmark.parse(current.start.order)
        ):
            if not parts and not sharding.virtual:
                return  # with pad=False, the last round may have nothing for this rank
            current.order = bookmark.stored()
            if last:
                current.length = current.taken + 1
            if sharding.virtual:
                batch = VirtualBatch(sharding.world_size, {rank: value for rank, (value, _) in parts.items()})
                yield Batch(batch, {rank: fingerprint for rank, (_, fingerprint) in parts.items()})
            else:
                value, fingerprint = parts[sharding.rank]
                yield Batch(value, {None: fingerprint})

    def _epoch(self, number: int) -> Epoch:
        options, sharding = self.options, self.sharding
        return Epoch(
            self._splitter,
            number,
            self._shards(),
            derivations.iterable_epoch(self.seed, self.name, number, sharding.rank if self.presharded else None),
            options.batch_size,
            options.drop_last,
            options.collate_fn,
            keep_items=sharding.world_size > 1 and options.batch_size is not None,
            keep_states=not sharding.virtual,  # they would differ between processes
        )
