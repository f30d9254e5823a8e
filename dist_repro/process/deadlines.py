"""Gives up on a call that blocks inside a library."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Callable, TypeVar

T = TypeVar("T")


def _serve(calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]]) -> None:
    while True:
        _make(*calls.get())


def _make(call: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)


class Caller:
    """Makes calls on a thread. Unlike an executor's, it is a daemon, so a stuck call cannot keep the process alive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        threading.Thread(target=_serve, args=[self._calls], name="dist_repro calls", daemon=True).start()

    def call(self, blocking: Callable[[], T], seconds: float) -> T:
        """Return the function's result.

        After `seconds` it raises `concurrent.futures.TimeoutError`, and the thread may then be lost for good.
        """
        future: Future[T] = Future()
        self._calls.put((blocking, future))
        return future.result(seconds)
