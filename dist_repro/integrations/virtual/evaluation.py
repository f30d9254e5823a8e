"""Shares an evaluation among the processes, so that it gives what one process would get from the same batches.

Batch i goes to virtual rank i mod N. After each round of N batches the processes exchange what these have returned and
done, and each then goes through all of them in order. So nothing is padded, and no sum depends on who ran what.

Each process evaluates every batch if the step changes an attribute other than by appending to a list, as in
`self.correct += n`, or if there is an `on_validation_batch_start`. Each process reads all of an iterable dataset.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable, NamedTuple

import torch
from torch.utils import data

from dist_repro.data import sharding
from dist_repro.data.reader import reader_of
from dist_repro.errors import ReproError
from dist_repro.integrations.virtual import collectives
from dist_repro.integrations.virtual.attributes import only_appends
from dist_repro.integrations.virtual.exchange import Exchange
from dist_repro.integrations.virtual.turns import Effects, Surroundings
from dist_repro.job import current
from dist_repro.rng import derivations, global_generators
from dist_repro.rng.streams import isolate_rng
from dist_repro.torch import private
from dist_repro.torch.data import conversion
from dist_repro.torch.data.loader import DataLoader
from dist_repro.trace import fingerprints

#: Evaluates a batch, given its number.
Compute = Callable[[Any, int], Any]

#: In the place of a loop's number, for the streams of the batches and of the loader.
_OF_BATCH, _OF_LOADER = -1, -2


@contextmanager
def _stream(purpose: int, number: int) -> Iterator[None]:
    with isolate_rng():
        step = global_generators.counters.step
        global_generators.rekey(derivations.turn_between_steps(current().seed, step, purpose, number))
        yield


class _Round(NamedTuple):
    #: The numbers of all its batches, and by number those that this process evaluates.
    numbers: range
    own: dict[int, Any]
    #: For a sharded model, which needs as many forward passes on every process.
    spare: object


def _index_batches(arguments: dict[str, Any]) -> list[Any]:
    """Take the order out of a loader's arguments, and return it as one process would read it."""
    size, drops = arguments.pop("batch_size", None), arguments.pop("drop_last", False)
    sampler, shuffles = arguments.pop("sampler", None), arguments.pop("shuffle", False)
    if "batch_sampler" in arguments:
        return list(arguments.pop("batch_sampler"))
    if sampler is None or isinstance(sampler, data.DistributedSampler):
        sampler = (data.RandomSampler if shuffles else data.SequentialSampler)(arguments["dataset"])
    return list(sampler if size is None else data.BatchSampler(sampler, size, drops))


class SharedLoader:
    """Stands for an evaluation's loader, and yields a `Ticket` for each of its batches."""

    def __init__(self, loader: Any, count: int, find_surroundings: Callable[[], Surroundings], *, is_sharded: bool):
        self._loader, self._count = loader, count
        self._find_surroundings, self._is_sharded = find_surroundings, is_sharded
        is_stock = isinstance(getattr(loader, "base_dataloader", loader), data.DataLoader)
        self._arguments = None
        if is_stock and not isinstance(loader.dataset, data.IterableDataset):
            self._arguments = {**conversion.arguments(loader), "persistent_workers": False}
            self._is_batched = self._arguments.get("batch_size", 1) is not None
            self._arguments.pop("pad", None)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        with _stream(_OF_LOADER, 0):
            return len(self._loader if self._arguments is None else _index_batches(dict(self._arguments)))

    def __iter__(self) -> Iterator[Ticket]:
        evaluation = _Evaluation(self._count, self._find_surroundings, is_sharded=self._is_sharded)
        rounds = self._streamed() if self._arguments is None else self._dealt(dict(self._arguments))
        now = next(rounds, None)
        while now is not None:
            for number in now.numbers[:-1]:
                yield Ticket(evaluation, now, number, is_last=False)
            before, now = now, next(rounds, None)
            yield Ticket(evaluation, before, before.numbers[-1], is_last=now is None)

    def _dealt(self, arguments: dict[str, Any]) -> Iterator[_Round]:
        """Each process fetches only its own batches."""
        with _stream(_OF_LOADER, 0):
            batches = _index_batches(arguments)
        padded = batches + batches[:1] * (-len(batches) % self._count)
        order = {"batch_sampler": padded} if self._is_batched else {"sampler": padded, "batch_size": None}
        loader: DataLoader[object] = DataLoader(**arguments, **order, name="evaluation", virtual_ranks=self._count)
        # Not through its iterator, whose batches the next step would take for its own.
        for first, fetched in zip(range(0, len(batches), self._count), reader_of(loader).open()[1]):
            numbers, by_rank = range(first, min(first + self._count, len(batches))), vars(fetched.value)["by_rank"]
            own = {first + rank: batch for rank, batch in by_rank.items() if first + rank in numbers}
            yield _Round(numbers, own, next(iter(by_rank.values())))

    def _streamed(self) -> Iterator[_Round]:
        """Each process reads the whole stream, since only that tells where a batch begins."""
        ranks = sharding.choose(virtual_ranks=self._count).ranks
        batches = itertools.chain.from_iterable([self._loader])  # it starts the loader inside the first stream
        for first in itertools.count(0, self._count):
            with _stream(_OF_LOADER, first):
                found = list(itertools.islice(batches, self._count))
            seen = {current().rank: (len(found), None if first else fingerprints.of(found[:1]).result())}
            if len(set(Exchange().merged("an evaluation's batches", seen).values())) > 1:
                raise ReproError(
                    "The processes read different batches to evaluate. With virtual ranks, give each of them all the "
                    "data: they share it out themselves."
                )
            if not found:
                return
            own = {first + rank: found[rank] for rank in ranks if rank < len(found)}
            yield _Round(range(first, first + len(found)), own, found[0])


def unshared(loader: object) -> object:
    return vars(loader)["_loader"] if isinstance(loader, SharedLoader) else loader


class _Evaluation:
    """One pass."""

    def __init__(self, count: int, find_surroundings: Callable[[], Surroundings], *, is_sharded: bool) -> None:
        self._find_surroundings, self._exchange = find_surroundings, Exchange()
        self._passes = -(-count // current().world_size) if is_sharded else 0
        self._surroundings: Surroundings | None = None
        #: By number, the present round's effects, and its batches if they are needed.
        self._effects: dict[int, Effects] = {}
        self._batches: dict[int, Any] = {}
        #: Whether a batch has changed an attribute otherwise than by appending to it. The next may read that change,
        #: so every process then has to evaluate them all.
        self._is_sequential = False

    def batch(self, now: _Round, number: int) -> Any:
        if number not in self._batches:
            with self._exchange.reporting():
                self._batches = self._exchange.merged("an evaluation's batches", now.own)
        return self._batches[number]

    def _compute(self, compute: Compute, batch: object, number: int) -> object:
        with _stream(_OF_BATCH, number), collectives.as_rank(0, 1, lambda _, value: [value]):
            return compute(batch, number)

    def _apart(self, surroundings: Surroundings, compute: Compute, batch: object, number: int) -> Effects:
        with surroundings.metrics.recording() as metrics:
            result = self._compute(compute, copy.deepcopy(batch), number)
        attributes = surroundings.attributes
        return Effects(result, attributes.to_changes(attributes.end_turn(0)), metrics)

    def _share(self, surroundings: Surroundings, now: _Round, compute: Compute) -> None:
        surroundings.attributes.settle()
        with self._exchange.reporting():
            own = {number: self._apart(surroundings, compute, batch, number) for number, batch in now.own.items()}
            for _ in range(len(own), self._passes):
                self._apart(surroundings, compute, now.spare, now.numbers[0])
            self._effects = self._exchange.merged("an evaluation", own)
        self._is_sequential = not all(only_appends(effects.changes) for effects in self._effects.values())

    def result(self, now: _Round, number: int, compute: Compute, *, on_all: bool) -> Any:
        surroundings = self._surroundings = self._surroundings or self._find_surroundings()
        if not (on_all or self._is_sequential or number in self._effects):
            self._share(surroundings, now, compute)
        if on_all or self._is_sequential:
            return self._compute(compute, self.batch(now, number), number)
        result, changes, metrics = self._effects[number]
        surroundings.attributes.settle()  # a hook may have replaced a list since
        surroundings.attributes.apply([changes])
        surroundings.metrics.replay(metrics)
        return result


class Ticket:
    """Stands for one batch, which some process evaluates."""

    def __init__(self, evaluation: _Evaluation, now: _Round, number: int, *, is_last: bool) -> None:
        self._evaluation, self._round, self._number, self.is_last = evaluation, now, number, is_last

    def batch(self) -> Any:
        """Collective: a copy of the batch."""
        return copy.deepcopy(self._evaluation.batch(self._round, self._number))

    def result(self, compute: Compute, *, on_all: bool = False) -> Any:
        """Collective: what `compute` returns for the batch. All else that it has done is then done here too.

        With `on_all`, every process calls it.
        """
        return self._evaluation.result(self._round, self._number, compute, on_all=on_all)


def is_sharded(model: torch.nn.Module) -> bool:
    return bool(private.fsdp_units(model))
