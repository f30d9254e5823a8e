"""Tells the readings of a clock, which belong to the launch, from other numbers."""

from __future__ import annotations

import datetime
import time
from typing import Any

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.process.flow import flow_of

_CLOCKS = (time.time, time.time_ns, time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns)
#: What each read as the process began, or a little before that.
_BEGAN = [clock() - (60 * 10**9 if type(clock()) is int else 60) for clock in _CLOCKS]


def is_clock_reading(value: object, *, timed: bool) -> bool:
    """`timed` says that the code sets it from a clock. If not, only a date is told: a sum may look like uptime."""
    if type(value) not in (int, float):
        return isinstance(value, (datetime.date, datetime.timedelta))
    clocks = zip(_BEGAN, _CLOCKS if timed else _CLOCKS[:2])
    return any(began <= value <= clock() for began, clock in clocks)  # type: ignore[operator]


@objects.remembered
def timed_attributes(cls: Any) -> frozenset[str]:
    """The attributes that a class's methods set from a clock."""
    methods = (method for base in cls.__mro__[:-1] for method in classes.functions_in(vars(base)))
    return frozenset(name for method in methods for name in flow_of(method.__code__).timed)
