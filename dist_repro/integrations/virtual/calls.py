"""Finds the results of the collective calls that virtual ranks make in their turns.

A turn cannot wait for a later one, so there are two ways to answer it:

- A call whose result is only logged gets a makeshift in a process's earlier turns. Its last turn gets the true result,
  since all other ranks have passed their values by then, and that turn's log is the one that is kept.
- Any other call spoils the turn. All ranks then rehearse, with makeshifts and then with the results of the rehearsal
  before, until the results are true. The turns that count are given those.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Callable

from dist_repro.errors import ReproError
from dist_repro.integrations.virtual import collectives
from dist_repro.integrations.virtual.exchange import REHEARSE, Exchange, packed
from dist_repro.job import current

#: These modules gather values only to log them.
_ONLY_LOG = ("trl.trainer.dpo_trainer", "trl.trainer.reward_trainer", "trl.trainer.sft_trainer")
_UNEQUAL = "The virtual ranks have made different collective calls in a step. Make the same ones on every rank."


class Calls:
    """Those of one round of turns."""

    def __init__(self, exchange: Exchange, count: int, turns: Sequence[int], *, finishes: bool = False) -> None:
        """With `finishes`, a spoilt turn runs to its end, since FSDP cannot be left in the middle of a pass."""
        self._exchange, self._count, self._turns = exchange, count, turns
        self._finishes, self._is_spoilt = finishes, False
        #: By rank, the name and the packed value of each call so far, and of each in the last rehearsal.
        self._given: dict[int, list[tuple[str, bytes]]] = {}
        self._known: dict[int, list[tuple[str, bytes]]] | None = None
        #: So many of the first calls have their true results in `_known`.
        self._true = 0

    @contextmanager
    def turn(self, rank: int) -> Iterator[None]:
        """A stand-in, whose number is beyond the count, poses as its process's first rank."""
        self._rank, self._given[rank], self._is_spoilt = rank, [], False
        with collectives.as_rank(rank if rank < self._count else self._turns[0], self._count, self._gather):
            yield
        if self._is_spoilt:
            self._exchange.merged(REHEARSE, {})

    def _own(self, index: int | slice) -> dict[int, Any]:
        return {rank: calls[index] for rank, calls in self._given.items() if rank < self._count}

    def _gather(self, name: str, value: object) -> list[object]:
        given = self._given[self._rank]
        given.append((name, packed(value)))
        index, calls = len(given) - 1, [given[-1]] * self._count
        if self._known is not None:
            known = [theirs[index] for theirs in self._known.values() if index < len(theirs)]
            # A value of another size may come from a rank that had gone by a makeshift, and then may not fit.
            fits = len({len(data) for _, data in [*known, given[-1]]}) == 1
            if len(known) == self._count and (fits or index < self._true):
                calls = known
            elif index < self._true:
                raise ReproError(_UNEQUAL)
        elif self._count > current().world_size and collectives.asked_by() not in _ONLY_LOG:
            if self._rank != self._turns[0]:
                raise ReproError(_UNEQUAL)
            self._is_spoilt = True
            if not self._finishes:
                self._exchange.merged(REHEARSE, {})
        elif self._rank == self._turns[-1]:
            calls = list(self._exchange.merged(f"call {index + 1} ({name})", self._own(index)).values())
        return [pickle.loads(data) for _, data in calls]

    def rehearse(self, take_turn: Callable[[int], object]) -> None:
        """Collective. Each rehearsal makes at least one more call's result true."""
        self._known = {}
        while self._true != sys.maxsize:
            for rank in self._turns:
                take_turn(rank)
            before, self._known = self._known, self._exchange.merged("a rehearsal", self._own(slice(None)))
            is_done = self._known == before or self._true + 1 >= max(map(len, self._known.values()))
            self._true = sys.maxsize if is_done else self._true + 1
