"""Notices a resumed script that counts its epochs from the start again, as `for epoch in range(10)` does.

Such a loop takes the right steps, and then too many, so no repeated step shows it. This looks at the script's
variables, and only ever warns.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from dist_repro.errors import is_library_code, warn


def _integers() -> dict[str, int]:
    """Those among the variables of the user's functions that are running."""
    found: dict[str, int] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not is_library_code(frame.f_code.co_filename):
            variables, function = frame.f_locals, frame.f_code.co_name
            where = "" if function == "<module>" else f" in {function}()"
            found = {**{f"`{name}`{where}": value for name, value in variables.items() if type(value) is int}, **found}
            # Before Python 3.13 the frame keeps this copy, and with it objects that the script has let go of.
            is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
            if is_copy and sys.getrefcount(variables) <= 3 and sys.gettrace() is None:
                variables.clear()
        frame = frame.f_back
    return found


class EpochCounters:
    """The variables that have gone up by one with each epoch."""

    def __init__(self, saved: Mapping[str, Any] | None) -> None:
        #: Each one's value in epoch 0. None before the first look.
        self._starts: dict[str, int] | None = saved["starts"] if saved else None
        self._resumed = saved is not None
        #: Variables that stood at their start as the run resumed, and may be mere constants, with that epoch.
        self._unproven: tuple[dict[str, int], int] = ({}, 0)
        self._epoch: int | None = saved["epoch"] if saved else None
        self._looked = False

    def look(self, epoch: int) -> None:
        """Called before each step. It does its work once in an epoch."""
        if self._looked and epoch == self._epoch:
            return
        seen_counting, self._looked, self._epoch, now = bool(self._epoch), True, epoch, _integers()
        resumed, self._resumed = self._resumed, False
        if self._starts is None:
            self._starts = {name: value - epoch for name, value in now.items() if value - epoch in (0, 1)}
            return
        restarted = {name: start for name, start in self._starts.items() if now.get(name) == start and epoch}
        self._starts = {name: start for name, start in self._starts.items() if now.get(name) == start + epoch}
        if resumed and not self._starts:
            self._unproven = restarted, epoch
        elif resumed:
            return
        starts, resumed_in = self._unproven
        if resumed and not seen_counting:  # within the first epoch, a counter could not be told from a constant
            return
        self._unproven = {}, 0
        for name in [name for name, start in starts.items() if now.get(name) == start + epoch - resumed_in][:1]:
            warn(
                f"This run has resumed in epoch {resumed_in}, but {name}, which counts the epochs, has started from "
                f"{starts[name]} again. If it ends the loop or steers training, the resume is not exact. Loop with "
                "`for epoch in range(loader.epoch, epochs)`, or keep the count in a dict in `state`."
            )

    def record(self) -> dict[str, Any]:
        return {"starts": self._starts, "epoch": self._epoch}
