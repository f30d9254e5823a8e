"""A transport for libraries that offer only blocking collectives on tensors."""

from __future__ import annotations

import os
import time
from concurrent.futures import TimeoutError
from typing import Callable, TypeVar

import numpy as np
from numpy.typing import NDArray

from dist_repro.cluster.transport import GRACE, Transport, absence, lost
from dist_repro.errors import ReproError
from dist_repro.process.deadlines import Caller
from dist_repro.process.memory import Data

T = TypeVar("T")
#: Not every library carries bytes.
Words = NDArray[np.int32]

#: The most words in one call, over all ranks.
_CHUNK = 1 << 24


class CollectiveTransport(Transport):
    """Such libraries cannot tell who is missing, and cannot take a call back: after a timeout, all calls fail.

    There is no side channel, since every message would need all ranks to take part.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._failure: ReproError | None = None
        self._caller = Caller()

    def _all_gather(self, words: Words) -> Words:
        """All ranks' words, joined in rank order. Each gives as many."""
        raise NotImplementedError

    def _broadcast(self, words: Words, root: int) -> Words:
        raise NotImplementedError

    def _in_time(self, call: str, blocking: Callable[[], T]) -> T:
        if self._failure is not None:
            raise self._failure
        try:
            return self._caller.call(blocking, self.timeout)
        except TimeoutError:
            self._failure = ReproError(absence(call, None, f"within {self.timeout:g} s"))
            raise self._failure from None
        except Exception as error:
            self._failure = lost(error)
            raise self._failure from error

    def barrier(self, call: str) -> None:
        self._in_time(call, lambda: self._all_gather(np.zeros(1, np.int32)))

    def _sizes(self, data: Data) -> list[int]:
        sizes: list[int] = self._all_gather(np.array([len(data)], np.int64).view(np.int32)).view(np.int64).tolist()
        return sizes

    def gather(self, data: Data) -> list[Data]:
        def move() -> list[Data]:
            sizes = self._sizes(data)
            words, step = _padded(data, max(sizes)), max(1, _CHUNK // self.world_size)
            rows = np.zeros((self.world_size if self.rank == 0 else 0, words.size), np.int32)
            for start in range(0, words.size, step):
                part = self._all_gather(words[start : start + step])
                if self.rank == 0:
                    rows[:, start : start + step] = part.reshape(self.world_size, -1)
            return [row.view(np.uint8)[:size].data for row, size in zip(rows, sizes)]

        return self._in_time("A transfer between ranks", move)

    def broadcast(self, data: Data, root: int) -> Data:
        def move() -> Data:
            size = self._sizes(data)[root]
            words = _padded(data if self.rank == root else b"", size)
            for start in range(0, words.size, _CHUNK):
                words[start : start + _CHUNK] = self._broadcast(words[start : start + _CHUNK], root)
            return words.view(np.uint8)[:size].data

        return self._in_time("A transfer between ranks", move)

    def abort(self) -> None:
        # The library's exit handler would wait for ranks that are waiting for this one.
        time.sleep(GRACE / 2)  # for the other ranks to print the same error
        os._exit(1)

    def is_open(self) -> bool:
        return self._failure is None


def _padded(data: Data, size: int) -> Words:
    words = np.zeros(-(-size // 4), np.int32)
    words.view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
    return words
