"""Delays a trainer's own signal handler until all ranks have finished the same step."""

from __future__ import annotations

import signal
from typing import Any

from dist_repro.cluster import sync_point
from dist_repro.startup.initialization import cluster


class DelayedHandler:
    """Calls Lightning's SLURM handler between steps.

    By itself that handler saves wherever the signal finds it, and a checkpoint from inside a step cannot resume.
    """

    def __init__(self, number: int, call: str, steps_done: int) -> None:
        """Collective. It takes the place of the signal's handler."""
        self._number, self._heard, self._due = number, False, False
        self._sync_point = sync_point.arrange(cluster(), call, steps_done)
        self._handler: Any = signal.signal(number, self._hear)

    def _hear(self, *_: Any) -> None:
        self._heard = True
        self._sync_point.request()

    def step_ended(self, steps_done: int, *, may_save: bool) -> None:
        self._due |= bool(self._sync_point.reached(steps_done, lambda: ["signal"] if self._heard else []))
        if self._due and may_save:
            self._heard = self._due = False
            self._handler(self._number, None)
