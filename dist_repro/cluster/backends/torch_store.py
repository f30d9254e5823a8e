"""A barrier and a side channel over a torch.distributed store.

Both poll, because a blocking wait on a store cannot be interrupted and leaves a timed-out socket unusable.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from typing import Callable

import torch.distributed as dist

from dist_repro.cluster.transport import GRACE, absence
from dist_repro.errors import ReproError, name_ranks
from dist_repro.process.deadlines import polls

_ALL_HERE = "ok"


def post(store: dist.Store, key: str, text: str) -> None:
    """Store a text so that `peek` can look for it without waiting.

    `get` blocks until its key exists, and torch 2.1 has no `check`. Its `compare_set` builds the result without the
    GIL, which corrupts the heap beside any other thread. So a counter says that the text is there.
    """
    store.set(key, text)
    store.add(f"{key}!", 1)


def peek(store: dist.Store, key: str) -> str | None:
    # Where there is a `check` it is used, because a FileStore appends to its file at every `add`.
    posted = store.check([f"{key}!"]) if hasattr(store, "check") else store.add(f"{key}!", 0)
    return str(store.get(key).decode()) if posted else None


def erase(store: dist.Store, key: str) -> None:
    store.delete_key(f"{key}!")
    store.delete_key(key)


class StoreSideChannel:
    """Two numbered logs: one that rank 0 writes, and one that it reads."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._store = store
        self._out, self._in = ("down", "up") if rank == 0 else ("up", "down")
        self._read = 0

    def send(self, text: str) -> None:
        post(self._store, f"{self._out}/{self._store.add(self._out, 1)}", text)

    def receive(self) -> list[str]:
        found = []
        while (text := peek(self._store, key := f"{self._in}/{self._read + 1}")) is not None:
            found.append(text)
            self._read += 1
            if self._in == "up":
                erase(self._store, key)
        return found

    def before_closing(self, callback: Callable[[], None]) -> None:
        """The store lives as long as we refer to it."""


class StoreBarrier:
    """A barrier that can say who is missing."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, timeout: float) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._round = 0
        self._welcomed: set[str] = set()
        self.attempt = self._join(timeout)
        self.barrier("init()", timeout, self._welcome if rank == 0 else None)

    def _polls(self, seconds: float) -> Iterator[None]:
        return polls(seconds, max(0.01, 1e-4 * self._world_size))

    def _join(self, timeout: float) -> str:
        """Learn a key prefix that no earlier attempt used. torchrun's store keeps keys across restarts.

        Each rank posts a new random token, and believes only an answer addressed to that token.
        """
        token = os.urandom(12).hex()
        if self._rank == 0:
            return token
        post(self._store, f"hello/{self._rank}", token)
        for _ in self._polls(timeout):
            if attempt := peek(self._store, f"welcome/{token}"):
                return attempt
        raise ReproError(absence("init()", [0], f"within {timeout:g} s"))

    def _welcome(self) -> None:
        for rank in range(1, self._world_size):
            token = peek(self._store, f"hello/{rank}")
            if token and token not in self._welcomed:
                post(self._store, f"welcome/{token}", self.attempt)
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
            erase(self._store, f"{last}/verdict")

    def _propose(self, here: str, verdict: str) -> None:
        """Post a verdict, unless there is one. So all ranks get the same, latecomers too."""
        if self._store.add(f"{here}/proposals", 1) == 1:
            post(self._store, f"{here}/verdict", verdict)

    def _await_verdict(self, here: str, call: str, timeout: float, meanwhile: Callable[[], None] | None) -> str:
        why = f"within {timeout:g} s"
        give_up_at = None
        for _ in self._polls(timeout):
            if verdict := peek(self._store, f"{here}/verdict"):
                return verdict
            if meanwhile:
                meanwhile()
            if give_up_at is None and (gone := peek(self._store, f"{self.attempt}/gone")):
                give_up_at = time.monotonic() + GRACE
                why = f"({name_ranks([int(gone)])} has already exited)"
            if give_up_at is not None and time.monotonic() > give_up_at:
                break
        absent = [rank for rank in range(self._world_size) if not self._store.add(f"{here}/{rank}", 0)]
        self._propose(here, absence(call, absent, why) if absent else _ALL_HERE)
        for _ in self._polls(timeout + GRACE):
            if verdict := peek(self._store, f"{here}/verdict"):
                return verdict
        return absence(call, absent or None, why)  # the rank that proposed first died before it could post

    def leave(self) -> None:
        """Spare the others a full timeout if they are waiting for this rank."""
        post(self._store, f"{self.attempt}/gone", str(self._rank))
