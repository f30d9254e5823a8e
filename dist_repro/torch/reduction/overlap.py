"""Keeps several exchanges in flight while the backward pass goes on."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Callable

from dist_repro.torch.reduction.p2p import Wait

#: Starts a transfer at each `next`, and yields what waits for it.
Stages = Iterator[Wait]


@functools.cache
def _worker(pid: int) -> SimpleQueue[Callable[[], None]]:
    """One thread for all pipelines, so that transfers start in the same order on every process.

    It is a daemon, unlike an executor's, because waiting for a dead peer must not keep the process alive.
    """
    tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    threading.Thread(target=serve, name="dist_repro reduction", daemon=True).start()
    return tasks


class Pipeline:
    """Each exchange moves on one stage whenever another is added, an order that timing cannot change.

    With `background`, that happens on another thread, so a slower peer does not stall this backward pass.
    NCCL needs none: there, waiting only orders work on the device.
    """

    def __init__(self, *, background: bool) -> None:
        self._submit = _worker(os.getpid()).put if background else lambda task: task()
        self._running: list[tuple[Stages, Wait]] = []
        self._error: Exception | None = None

    def add(self, stages: Stages) -> None:
        self._submit(lambda: self._advance((stages, lambda: None)))

    def finish(self) -> None:
        done = threading.Event()

        def drain() -> None:
            while self._running:
                self._advance()
            done.set()

        self._submit(drain)
        done.wait()  # the channels have their own timeouts
        if self._error is not None:
            raise self._error

    def _advance(self, *new: tuple[Stages, Wait]) -> None:
        running, self._running = [*self._running, *new], []
        if self._error is not None:
            return
        try:
            for stages, wait in running:
                wait()
                if (following := next(stages, None)) is not None:
                    self._running.append((stages, following))
        except Exception as error:
            self._error, self._running = error, []
