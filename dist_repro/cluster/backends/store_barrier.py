"""A barrier over a torch.distributed store that can say who is missing.

It polls, because a blocking wait on a store cannot be interrupted and leaves a timed-out socket unusable.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Any, Callable

from dist_repro.cluster.backends import store_kv
from dist_repro.cluster.transport import GRACE, absence
from dist_repro.errors import ReproError, name_ranks
from dist_repro.process.polling import polls

_ALL_HERE = "ok"


class StoreBarrier:
    def __init__(self, store: Any, rank: int, world_size: int, timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._round = 0
        self._welcomed: set[str] = set()
        self.attempt = self._join(timeout)
        self.barrier("init()", timeout, self._welcome if rank == 0 else None)

    def _peek(self, key: str) -> str | None:
        return store_kv.peek(self._store, key)

    def _polls(self, seconds: float) -> Iterator[None]:
        return polls(seconds, max(0.01, 1e-4 * self._world_size))

    def _join(self, timeout: float) -> str:
        """Learn a key prefix that no earlier attempt used. torchrun's store keeps keys across restarts.

        Each rank posts a new random token, and believes only an answer addressed to that token.
        """
        token = os.urandom(12).hex()
        if self._rank == 0:
            return token
        store_kv.post(self._store, f"hello/{self._rank}", token)
        for _ in self._polls(timeout):
            if attempt := self._peek(f"welcome/{token}"):
                return attempt
        raise ReproError(absence("init()", [0], f"within {timeout:g} s"))

    def _welcome(self) -> None:
        for rank in range(1, self._world_size):
            token = self._peek(f"hello/{rank}")
            if token and token not in self._welcomed:
                store_kv.post(self._store, f"welcome/{token}", self.attempt)
                self._welcomed.add(token)

    def barrier(self, call: str, timeout: float, meanwhile: Callable[[], None] | None = None) -> None:
        self._round += 1
        here = f"{self.attempt}/{self._round}"
        self._store.add(f"{here}/{self._rank}", 1)
        if self._store.add(f"{here}/count", 1) == self._world_size:
            self._propose(here, _ALL_HERE)

        verdict = self._await_verdict(here, call, timeout, meanwhile)
        if verdict != _ALL_HERE:
            self._store.add(f"{here}/told", 1)
            if self._rank == 0:  # the store may live in this process, and end with it
                for _ in self._polls(GRACE):
                    if self._store.add(f"{here}/told", 0) >= self._store.add(f"{here}/count", 0):
                        break
            raise ReproError(verdict)

        # Everyone is in this round, so nobody reads the last one any more.
        last = f"{self.attempt}/{self._round - 1}"
        self._store.delete_key(f"{last}/{self._rank}")
        if self._rank == 0:
            self._store.delete_key(f"{last}/count")
            self._store.delete_key(f"{last}/proposals")
            store_kv.erase(self._store, f"{last}/verdict")

    def _propose(self, here: str, verdict: str) -> None:
        """Post a verdict, unless there is one. So all ranks get the same, latecomers too."""
        if self._store.add(f"{here}/proposals", 1) == 1:
            store_kv.post(self._store, f"{here}/verdict", verdict)

    def _await_verdict(self, here: str, call: str, timeout: float, meanwhile: Callable[[], None] | None) -> str:
        why = f"within {timeout:g} s"
        give_up_at = None
        for _ in self._polls(timeout):
            if verdict := self._peek(f"{here}/verdict"):
                return verdict
            if meanwhile:
                meanwhile()
            if give_up_at is None and (gone := self._peek(f"{self.attempt}/gone")):
                give_up_at = time.monotonic() + GRACE
                why = f"({name_ranks([int(gone)])} has already exited)"
            if give_up_at is not None and time.monotonic() > give_up_at:
                break
        absent = [rank for rank in range(self._world_size) if not self._store.add(f"{here}/{rank}", 0)]
        self._propose(here, absence(call, absent, why) if absent else _ALL_HERE)
        for _ in self._polls(timeout + GRACE):
            if verdict := self._peek(f"{here}/verdict"):
                return verdict
        return absence(call, absent or None, why)  # the rank that proposed first died before it could post

    def leave(self) -> None:
        """Spare the others a full timeout if they are waiting for this rank."""
        store_kv.post(self._store, f"{self.attempt}/gone", str(self._rank))
