"""Gives each virtual rank its turn at a trainer's step, with attributes, metrics and collective calls of its own."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Callable, NamedTuple, TypeVar

import torch

from dist_repro.errors import ReproError
from dist_repro.integrations.trainer_state import Part
from dist_repro.integrations.virtual.attributes import Changes, SharedAttributes, name_of
from dist_repro.integrations.virtual.calls import Calls
from dist_repro.integrations.virtual.exchange import Exchange, Rehearse
from dist_repro.integrations.virtual.metrics import Call, Metrics
from dist_repro.integrations.virtual.reach import Place
from dist_repro.job import current
from dist_repro.rng.streams import isolate_rng
from dist_repro.torch.virtual.loop import VirtualBatch
from dist_repro.torch.virtual.ranks import TrainerRanks

T = TypeVar("T")

#: Takes a rank's turn, given the rank and its parts of the batches.
Body = Callable[[int, list[Any]], T]


class Effects(NamedTuple):
    """What a turn has returned and done."""

    result: Any
    changes: Changes
    metrics: list[Call]


class Surroundings:
    """The objects besides the weights that a turn may change."""

    def __init__(self, model: torch.nn.Module, parts: Mapping[str, Part], ranks: Collection[int] = ()) -> None:
        self.attributes = SharedAttributes(model, parts, ranks)
        self.metrics = Metrics([model, *(value for part in parts.values() for value in part.followed().values())])


class Turns:
    def __init__(self, count: int, model: torch.nn.Module, gathered: Collection[str] = ()) -> None:
        """Collective. `gathered` are the paths of the attributes that log what has been gathered from all ranks."""
        self.ranks, self._model, self._gathered = TrainerRanks(count, model), model, tuple(gathered)
        self._exchange = Exchange()
        self._surroundings: Surroundings | None = None
        self.find_parts: Callable[[], Mapping[str, Part]] = dict

    def _settled(self) -> Surroundings:
        if self._surroundings is None:
            self._surroundings = Surroundings(self._model, self.find_parts(), self.ranks.turns)
        self._surroundings.attributes.settle()
        return self._surroundings

    def _parts(self, rank: int, batches: Sequence[VirtualBatch]) -> list[Any]:
        """A stand-in gets a copy of its process's first batch."""
        owner = rank if rank < self.ranks.count else self.ranks.turns[0]
        if not all(owner in batch.by_rank for batch in batches):
            raise ReproError(f"Virtual rank {owner} has no batch in this step. Give the training loader pad=True.")
        return [batch.by_rank[owner] for batch in batches]

    def look(self, batches: Sequence[VirtualBatch], body: Body[T]) -> dict[int, T]:
        """Collective: this process's results of a body that only looks at the batches, such as to count tokens."""
        calls = Calls(self._exchange, self.ranks.count, self.ranks.turns)

        def take(rank: int) -> T:
            with calls.turn(rank):
                return body(rank, self._parts(rank, batches))

        with self._exchange.reporting(), isolate_rng():
            try:
                return {rank: take(rank) for rank in self.ranks.turns}
            except Rehearse:
                calls.rehearse(take)
                return {rank: take(rank) for rank in self.ranks.turns}

    def train(self, batches: Sequence[VirtualBatch], body: Body[T]) -> list[T]:
        """Collective: every rank's result. The gradients are then their mean, and the attributes are rank 0's."""
        ranks, surroundings, turns = self.ranks, self._settled(), self.ranks.turns
        calls, found, everyone = Calls(self._exchange, ranks.count, turns, finishes=ranks.is_sharded), {}, {}
        can_repeat = ranks.count > current().world_size

        def take(rank: int, *, counts: bool, may_come_again: bool) -> Effects:
            attributes, parts = surroundings.attributes, self._parts(rank, batches)
            attributes.begin_turn(rank)
            try:
                with surroundings.metrics.recording() as metrics, calls.turn(rank):
                    result = body(rank, copy.deepcopy(parts) if may_come_again else parts)
            finally:
                contents = attributes.end_turn(rank)
            shown = attributes.to_changes(
                {place: one for place, one in contents.items() if self._leader(place) == rank}
            )
            if counts:
                attributes.keep(rank, {place: one for place, one in contents.items() if not self._is_gathered(place)})
            return Effects(result, shown, metrics)

        def rehearse(rank: int) -> None:
            ranks.rehearse(rank)
            take(rank, counts=False, may_come_again=True)

        def take_for_good(rank: int) -> Effects:
            try:
                return take(rank, counts=True, may_come_again=can_repeat and rank == turns[0])
            except Rehearse:
                calls.rehearse(rehearse)
                ranks.retake()
                return take(rank, counts=True, may_come_again=False)

        with closing(ranks.each()) as each:
            for _, rank in zip(each, turns):
                with self._exchange.reporting():
                    found[rank] = take_for_good(rank)
                    if rank == turns[-1]:  # before the gradients are added, so that an error reaches all processes
                        own = {one: effects for one, effects in found.items() if one < ranks.count}
                        everyone = self._exchange.merged("the step's end", own)
        surroundings.attributes.apply((effects.changes for effects in everyone.values()), self._is_gathered)
        for effects in everyone.values():
            surroundings.metrics.replay(effects.metrics)
        return [effects.result for effects in everyone.values()]

    def _is_gathered(self, place: Place) -> bool:
        return name_of(place).partition("[")[0] in self._gathered

    def _leader(self, place: Place) -> int:
        """The rank whose value code between steps sees. The last one has always had true results of a gather."""
        return self.ranks.count - 1 if self._is_gathered(place) else 0

    def from_rank_0(self, value: Callable[[], T]) -> T:
        """Collective: what the function returns on the process that has virtual rank 0."""
        with self._exchange.reporting():
            first: T = self._exchange.merged("a batch", {0: value()} if 0 in self.ranks.turns else {})[0]
        return first

    def export(self) -> dict[int, Changes]:
        """Collective: each rank's own attributes, for a checkpoint."""
        with self._exchange.reporting():
            attributes = self._settled().attributes
            own = {rank: attributes.export(rank) for rank in self.ranks.turns if rank < self.ranks.count}
            return self._exchange.merged("a save", own)

    def load(self, saved: Any) -> None:
        """Call it when rank 0's attributes have been restored."""
        attributes = self._settled().attributes
        for rank, changes in (saved or {}).items():
            attributes.load(rank, changes)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """For code that leaves rank 0's attributes as they are, but may build them anew."""
        attributes = self._settled().attributes
        own = {rank: attributes.export(rank) for rank in self.ranks.turns}
        yield
        self.load(own)
