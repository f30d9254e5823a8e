"""The interval between a run's periodic saves, as users write it."""

from __future__ import annotations

import re
import time
from datetime import timedelta
from typing import Any

from dist_repro.errors import ReproError, as_integer

_SPAN = re.compile(r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*(s|sec|seconds?|m|min|minutes?|h|hours?)\s*")
_SECONDS = {"s": 1, "m": 60, "h": 3600}


class SaveInterval:
    """Every so many steps, every so much time, or never."""

    def __init__(self, every: Any) -> None:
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

    def restart(self) -> None:
        """Start the time span again. It counts from the end of a save, so slow saves cannot crowd training out."""
        self._since = time.monotonic()

    def timed_out(self) -> bool:
        """Whether the time span is over. Ask only one rank, since clocks differ."""
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds
