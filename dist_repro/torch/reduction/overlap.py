"""Keeps several exchanges in flight while the backward pass goes on."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any, Callable, NamedTuple

import torch

from dist_repro.torch import devices
from dist_repro.torch.reduction.p2p import Wait

#: Starts a transfer at each `next`, and yields what waits for it.
Stages = Iterator[Wait]


class _Running(NamedTuple):
    stages: Stages
    wait: Wait
    stream: Any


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
    On a GPU a CUDA stream of its own does that job, since waiting for NCCL only makes the current stream wait.
    """

    def __init__(self, *, background: bool) -> None:
        self._submit = _worker(os.getpid()).put if background else lambda task: task()
        self._running: list[_Running] = []
        self._devices: set[torch.device] = set()
        self._error: Exception | None = None

    def add(self, stages: Stages, device: torch.device) -> None:
        """The exchange sees what has been queued on that device so far. Leave its tensors alone until `finish`."""
        if (stream := devices.side_stream(device)) is not None:
            stream.wait_stream(devices.current_stream(device))
            self._devices.add(device)
        self._submit(lambda: self._advance(_Running(stages, lambda: None, stream)))

    def finish(self) -> None:
        done = threading.Event()

        def drain() -> None:
            while self._running:
                self._advance()
            done.set()

        self._submit(drain)
        done.wait()  # the channels have their own timeouts
        while self._devices:
            device = self._devices.pop()
            devices.current_stream(device).wait_stream(devices.side_stream(device))
        if self._error is not None:
            raise self._error

    def _advance(self, *new: _Running) -> None:
        running, self._running = [*self._running, *new], []
        if self._error is not None:
            return
        try:
            for stages, wait, stream in running:
                with nullcontext() if stream is None else torch.cuda.stream(stream):
                    wait()
                    if (following := next(stages, None)) is not None:
                        self._running.append(_Running(stages, following, stream))
        except Exception as error:
            self._error, self._running = error, []
