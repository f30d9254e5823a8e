"""Cuts one epoch's global order into each rank's batches. Frozen: it decides users' bits."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from dist_repro.errors import ReproError
from dist_repro.rng.permutation import Permutation

#: Positions shuffled at a time: enough to hide NumPy's cost per call.
_CHUNK = 8192


class Plan(Protocol):
    #: Samples that come twice, to give every rank the same number of batches.
    padding: int

    def length(self, rank: int) -> int: ...

    def batches(self, rank: int, start: int) -> Iterator[list[object]]:
        """The dataset indices of a rank's batches, from a position on."""


class Slots:
    """Cuts `size` positions into batches. Slot `position * world_size + rank` is one rank's batch.

    Slots are full until near the end, where what is left is spread evenly over the last round, or over
    the last two if that is needed to leave none empty.
    """

    def __init__(self, size: int, batch_size: int, world_size: int, *, drop_last: bool, pad: bool) -> None:
        self._batch_size = batch_size
        rounds, self._rest = divmod(size, batch_size * world_size)
        self._tail = 0
        self.padding = 0
        if drop_last or self._rest == 0:
            self._rest = 0
        elif self._rest >= world_size:
            self._tail = world_size
        elif rounds > 0 and batch_size > 1:
            rounds -= 1
            self._rest += batch_size * world_size
            self._tail = 2 * world_size
        else:
            self.padding = world_size - self._rest if pad else 0
            self._tail = self._rest = self._rest + self.padding
        self._full = rounds * world_size
        self.count = self._full + self._tail

    def start(self, slot: int) -> int:
        """A slot's first position. Padding lies past `size`, and wraps around."""
        if slot <= self._full:
            return slot * self._batch_size
        each, extra = divmod(self._rest, self._tail)
        slot -= self._full
        return self._full * self._batch_size + slot * each + min(slot, extra)


class SamplePlan:
    """Batches cut from an order of samples: 0, 1, 2..., a shuffle of that, or a sampler's indices."""

    def __init__(self, order: Permutation | Sequence[object] | None, size: int, slots: Slots, world_size: int) -> None:
        self._order = order
        self._size = size
        self._slots = slots
        self._world_size = world_size
        self.padding = slots.padding

    def length(self, rank: int) -> int:
        return len(range(rank, self._slots.count, self._world_size))

    def batches(self, rank: int, start: int) -> Iterator[list[object]]:
        spans: list[tuple[int, int]] = []
        pending = 0
        for slot in range(start * self._world_size + rank, self._slots.count, self._world_size):
            first, end = self._slots.start(slot), self._slots.start(slot + 1)
            spans.append((first, end))
            pending += end - first
            if pending >= _CHUNK:
                yield from self._look_up(spans)
                spans, pending = [], 0
        if spans:
            yield from self._look_up(spans)

    def _look_up(self, spans: list[tuple[int, int]]) -> Iterator[list[object]]:
        firsts, ends = np.array(spans, np.int64).T
        lengths = ends - firsts
        positions = (np.repeat(ends - np.cumsum(lengths), lengths) + np.arange(lengths.sum())) % self._size
        if self._order is None:
            indices = positions.tolist()
        elif isinstance(self._order, Permutation):
            indices = self._order.at(positions).tolist()
        else:
            indices = [self._order[position] for position in positions.tolist()]
        offset = 0
        for first, end in spans:
            yield indices[offset : offset + end - first]
            offset += end - first


class BatchPlan:
    """A batch sampler's batches, given to the ranks in turn. The last ones are halved until every rank has as many."""

    def __init__(self, batches: list[list[object]], world_size: int, *, drop_last: bool, pad: bool) -> None:
        self._world_size = world_size
        self.padding = 0
        if drop_last:
            batches = batches[: len(batches) - len(batches) % world_size]
        missing = -len(batches) % world_size
        if missing and sum(len(batch) - 1 for batch in batches if batch) >= missing:
            batches = _split(batches, missing)
        elif missing and pad:
            repeats = [batches[index % len(batches)] for index in range(missing)]
            self.padding = sum(map(len, repeats))
            batches = batches + repeats
        self._batches = batches

    def length(self, rank: int) -> int:
        return len(range(rank, len(self._batches), self._world_size))

    def batches(self, rank: int, start: int) -> Iterator[list[object]]:
        return iter(self._batches[start * self._world_size + rank :: self._world_size])


class EndlessPlan:
    """Batches from an order that never ends, given to the ranks in turn. It is read once, as they are asked for."""

    padding = 0

    def __init__(self, order: Iterator[Any], batch_size: int | None, world_size: int, readers: int) -> None:
        """With no `batch_size`, the order is one of batches. `readers` is how often `batches` will be called."""
        self._all = order if batch_size is None else iter(lambda: list(itertools.islice(order, batch_size)), [])
        self._world_size, self._readers = world_size, readers
        self._copies: list[Iterator[Any]] = []

    def length(self, rank: int) -> int:
        return sys.maxsize

    def batches(self, rank: int, start: int) -> Iterator[list[object]]:
        if not self._copies:
            left = itertools.chain(itertools.islice(self._all, start * self._world_size, None), _ended())
            self._copies += itertools.tee(left, self._readers)
        return itertools.islice(self._copies.pop(), rank, None, self._world_size)


def _ended() -> Iterator[list[object]]:
    raise ReproError(
        "The sampler was taken for endless, since it gave far more than its length, but it has ended. Give it a "
        "__len__ that says how much it gives."
    )
    yield


def _split(batches: list[list[object]], missing: int) -> list[list[object]]:
    batches = list(batches)
    while missing:
        for index in reversed(range(len(batches))):
            batch = batches[index]
            if missing and len(batch) > 1:
                half = (len(batch) + 1) // 2
                batches[index : index + 1] = batch[:half], batch[half:]
                missing -= 1
    return batches
