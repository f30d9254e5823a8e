"""Gives each virtual rank its turn at a trainer's step, with attributes, metrics and collective calls of its own."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import Any, Callable, NamedTuple, TypeVar

import torch

from dist_repro.errors import ReproError
from dist_repro.integrations.trainer_state import Part
from dist_repro.integrations.virtual.attributes import Changes, SharedAttributes
from dist_repro.integrations.virtual.calls import Calls
from dist_repro.integrations.virtual.exchange import Exchange, Rehearse
from dist_repro.integrations.virtual.metrics import Call, Metrics
from dist_repro.integrations.virtual.snapshots import Change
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

    def __init__(self, model: torch.nn.Module, parts: Mapping[str, Part]) -> None:
        self.attributes = SharedAttributes(model, parts)
        self.metrics = Metrics([model, *(value for part in parts.values() for value in part.followed().values())])


class Turns:
    def __init__(self, count: int, model: torch.nn.Module, gathered: Collection[str] = ()) -> None:
        """Collective. `gathered` are the paths of the attributes that log what has been gathered from all ranks."""
        self.ranks, self._model, self._gathered = TrainerRanks(count, model), model, gathered
        self._exchange = Exchange()
        self._surroundings: Surroundings | None = None
        #: For each of this process's ranks, the attributes in which it differs from rank 0.
        self._own: dict[int, Changes] = {rank: {} for rank in self.ranks.turns}
        self.find_parts: Callable[[], Mapping[str, Part]] = dict

    def _settled(self) -> Surroundings:
        """What code between steps has done to an attribute, it has done for all ranks."""
        if self._surroundings is None:
            self._surroundings = Surroundings(self._model, self.find_parts())
        for path in self._surroundings.attributes.settle():
            for own in self._own.values():
                own.pop(path, None)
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
        calls, found, everyone = Calls(self._exchange, ranks.count, turns), {}, {}
        can_repeat = ranks.count > current().world_size

        def take(rank: int, *, counts: bool, may_come_again: bool) -> Effects:
            attributes, parts = surroundings.attributes, self._parts(rank, batches)
            attributes.apply(self._own[rank])
            try:
                with surroundings.metrics.recording() as metrics, calls.turn(rank):
                    result = body(rank, copy.deepcopy(parts) if may_come_again else parts)
            finally:
                changes = attributes.changes()
                own = {path: attributes.as_it_is(path) for path in changes if rank and path not in self._gathered}
                attributes.undo(changes)
            if counts:
                self._own[rank] = own
            return Effects(result, {path: one for path, one in changes.items() if self._leader(path) == rank}, metrics)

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
        self._keep(surroundings, everyone)
        return [effects.result for effects in everyone.values()]

    def _leader(self, path: str) -> int:
        """The rank whose value code between steps sees. The last one has always had true results of a gather."""
        return self.ranks.count - 1 if path in self._gathered else 0

    def _keep(self, surroundings: Surroundings, everyone: Mapping[int, Effects]) -> None:
        attributes = surroundings.attributes
        for path in everyone[0].changes.keys() - set(self._gathered):
            for rank, own in self._own.items():
                if rank and path not in own:
                    own[path] = attributes.as_it_is(path)
        for effects in everyone.values():
            attributes.apply(effects.changes)
            surroundings.metrics.replay(effects.metrics)
        attributes.settle()

    def from_rank_0(self, value: Callable[[], T]) -> T:
        """Collective: what the function returns on the process that has virtual rank 0."""
        with self._exchange.reporting():
            first: T = self._exchange.merged("a batch", {0: value()} if 0 in self._own else {})[0]
        return first

    def export(self) -> dict[int, dict[str, list[object]]]:
        """Collective: each rank's own attributes, for a checkpoint."""
        self._settled()
        own = {rank: {path: list(one) for path, one in sorted(changes.items())} for rank, changes in self._own.items()}
        with self._exchange.reporting():
            return self._exchange.merged("a save", {rank: one for rank, one in own.items() if rank < self.ranks.count})

    def load(self, saved: Any) -> None:
        """Call it when rank 0's attributes have been restored."""
        self._settled()
        for rank in self._own:
            self._own[rank] = {path: Change(*one) for path, one in (saved or {}).get(rank, {}).items()}
