"""Waits with a deadline for what has none of its own: by polling, or by blocking another thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Callable, TypeVar

T = TypeVar("T")


def polls(seconds: float, longest_pause: float) -> Iterator[None]:
    """Yield at once, and then less and less often until the time is up."""
    deadline, pause = time.monotonic() + seconds, 2e-5
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(longest_pause, pause * 1.3)
        yield


def _serve(calls: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        calls.get()()


def _make(call: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)


class Caller:
    """Makes calls on a thread. Unlike an executor's, it is a daemon, so a stuck call cannot keep the process alive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=_serve, args=[self._calls], name="dist_repro calls", daemon=True).start()

    def call(self, blocking: Callable[[], T], seconds: float) -> T:
        """Return the function's result.

        After `seconds` it raises `concurrent.futures.TimeoutError`, and the thread may then be lost for good.
        """
        future: Future[T] = Future()
        self._calls.put(lambda: _make(blocking, future))
        return future.result(seconds)
