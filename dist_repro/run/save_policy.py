"""Decides when a run saves: the interval as users write it, and the step after which a request is met.

A periodic save is made as the next step begins, so it includes the code between the two. Where a loop fetches that
step's batch, the save comes just before. If no step follows, it is made when the job ends.

After a micro-step with `save=False`, it waits for the next whole step. It also waits while FSDP2 is accumulating
gradients, and while a wrapper that prefetches batches is filling or emptying its queue.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

from dist_repro.errors import ReproError, as_integer
from dist_repro.process.steps import Outcome, Step

_SPAN = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*(s|sec|seconds?|m|min|minutes?|h|hours?)\s*")
_SECONDS = {"s": 1, "m": 60, "h": 3600}


class SaveInterval:
    """Every so many steps, every so much time, or never."""

    def __init__(self, every: object) -> None:
        self.steps = as_integer(every)
        self._seconds = every.total_seconds() if isinstance(every, timedelta) else None
        if isinstance(every, str) and (span := _SPAN.fullmatch(every)):
            self._seconds = float(span[1]) * _SECONDS[span[2][0]]
        if every is not None and (self.steps or self._seconds or 0) <= 0:
            raise ReproError(
                f"save_every={every!r} is not valid. Pass an integer of at least 1 for steps, or a time span: a "
                "timedelta, or text such as '30s', '10m' or '2h'."
            )
        self.restart()

    def __str__(self) -> str:
        return str(self.steps) if self._seconds is None else f"{self._seconds:g} s"

    def is_periodic(self) -> bool:
        return bool(self.steps or self._seconds)

    def restart(self) -> None:
        """Start the time span again. It counts from the end of a save, so slow saves cannot crowd training out."""
        self._since = time.monotonic()

    def timed_out(self) -> bool:
        """Whether the time span is over. Ask only one rank, since clocks differ."""
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds


class Save(NamedTuple):
    tags: tuple[str, ...] = ()
    #: Whether the process ends after it.
    stop: bool = False


class SavePolicy:
    def __init__(self, every: int | None = None) -> None:
        """`every` is a number of steps."""
        self._every = every
        self.reset()

    def reset(self) -> None:
        self.pending: Save | None = None
        self._deferred = False
        #: The tags of a save that was made inside the step in progress.
        self._inside: tuple[str, ...] | None = None

    def request(self, *, stop: bool = False) -> None:
        """Ask for a save at the next place from which a run can resume."""
        pending = self.pending or Save()
        self.pending = pending._replace(stop=stop or pending.stop)

    def saved_inside_step(self, tags: Iterable[str]) -> None:
        """Note a save inside a step, which is made again with these tags when the step ends."""
        self._inside = tuple(sorted(set(tags)))

    def after_step(self, step: Step, *, waits: bool = False) -> Save | None:
        """The save to make now. With `waits`, it is made as the next step begins, and so holds the code between."""
        inside, self._inside = self._inside, None
        if step.outcome is Outcome.RAISED:
            return None
        if self._every and step.steps_done % self._every == 0:
            self.request()
        if inside is not None and step.outcome is Outcome.FINISHED:
            self.pending = (self.pending or Save())._replace(tags=inside)
        if step.outcome is Outcome.LEFT or not step.may_save or step.postpones_save:
            return None
        self._deferred = self.pending is not None and (step.defers_save or waits)
        return None if self._deferred else self.pending

    def deferred(self) -> Save | None:
        """The save to make as the next step begins."""
        return self.pending if self._deferred else None

    def saved(self, *, stopped: bool = False) -> None:
        """Note that a save was made. It meets any pending request, except that a request to stop needs `stopped`."""
        if stopped or not (self.pending and self.pending.stop):
            self.pending, self._deferred = None, False

    def defer(self, save: Save | None) -> None:
        """Ask for a save as the next step begins."""
        self.pending, self._deferred = save, save is not None
