"""Notices a resumed script that counts its epochs or steps from the start again, as `for epoch in range(10)` does.

Such a loop takes the right steps, and then too many, so no repeated step shows it. This looks at the script's
variables, and only ever warns.
"""

from __future__ import annotations

import inspect
import sys

from dist_repro.errors import warn
from dist_repro.objects import user_frames
from dist_repro.process.steps import Step
from dist_repro.run.core import RunCore
from dist_repro.run.interfaces import Detector
from dist_repro.run.loop_place import SavedCounters, SavedPlace


def _integers() -> dict[str, int]:
    """The integer variables of the user's functions that are running."""
    found: dict[str, int] = {}
    for frame in user_frames():
        variables, function = frame.f_locals, frame.f_code.co_name
        where = "" if function == "<module>" else f" in {function}()"
        # The list is a copy, because another thread may add a global meanwhile.
        own = {f"`{name}`{where}": value for name, value in list(variables.items()) if type(value) is int}
        found = {**own, **found}
        # Before Python 3.13 the frame keeps this copy, and with it objects that the script has let go of.
        is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_copy and sys.getrefcount(variables) <= 3 and sys.gettrace() is None:
            variables.clear()
    return found


_REMEDIES = {"epoch": "for epoch in range(loader.epoch, epochs)", "step": "for step in run.steps(total)"}


class _Counters:
    """The variables that have gone up by one with each epoch, or with each step."""

    def __init__(self, unit: str, saved: SavedCounters | None) -> None:
        self._unit = unit
        #: Each one's value at count 0. None before the first look.
        self._starts: dict[str, int] | None = saved["starts"] if saved else None
        #: The count at the last look, and whether those variables have been seen to go up. Else they may be constants.
        self._count: int | None = saved["count"] if saved else None
        self._proven: bool = saved["proven"] if saved else False
        self._resumed = self._starts is not None
        #: Variables that stood at their start as the run resumed, and the count then.
        self._restarted: tuple[dict[str, int], int] = ({}, 0)

    def found_any(self) -> bool:
        return self._proven and bool(self._starts)

    def look(self, count: int, *, quiet: bool = False) -> None:
        """Before a step: compare the variables with the count of epochs or steps. It does so once for each count."""
        if count == self._count and not self._resumed:
            return
        now, resumed, was_proven = _integers(), self._resumed, self._proven
        self._proven |= self._count not in (None, count)
        self._count, self._resumed = count, False
        if self._starts is None:
            self._starts = {name: value - count for name, value in now.items() if value - count in (0, 1)}
            return
        restarted = {name: start for name, start in self._starts.items() if now.get(name) == start and count}
        self._starts = {name: start for name, start in self._starts.items() if now.get(name) == start + count}
        if resumed and not self._starts:
            self._restarted = restarted, count
        if resumed and not was_proven:
            return
        (starts, resumed_at), self._restarted = self._restarted, ({}, 0)
        names = [name for name, start in starts.items() if now.get(name) == start + count - resumed_at]
        if names and not quiet:
            warn(
                f"This run has resumed in {self._unit} {resumed_at}, but {names[0]}, which counts the {self._unit}s, "
                f"has started from {starts[names[0]]} again. If it ends the loop or steers training, the resume is not "
                f"exact. Loop with `{_REMEDIES[self._unit]}`, or keep the count in a dict in `state`."
            )

    def record(self) -> SavedCounters:
        return {"starts": self._starts, "count": self._count, "proven": self._proven}


class LoopCounters(Detector):
    def __init__(self, core: RunCore) -> None:
        self._inbox, self._place = core.inbox, core.place

    def restart(self, saved: SavedPlace, *, exact: bool) -> None:
        self._epochs = _Counters("epoch", saved.get("epoch") if exact else None)
        self._steps = _Counters("step", saved.get("step") if exact else None)
        self._steps_begun = 0

    def before_step(self, step: Step) -> None:
        self._steps_begun += 1
        place, training = self._place, [passes for passes in self._inbox.own if passes.training]
        if training or (place.loop is not None and not place.loop.loaders):
            self._epochs.look(min(passes.epoch for passes in training) if training else place.loops - 1)
        # Only where an epoch begins can a count of steps be told from a count of batches, which may start again.
        telling = any(passes.began_anew() for passes in training) if training else self._steps_begun == 2
        if not place.in_steps_loop and (self._steps_begun == 1 or telling):
            self._steps.look(step.number, quiet=self._epochs.found_any())

    def notes(self, *, by_hand: bool) -> SavedPlace:
        return {"epoch": self._epochs.record(), "step": self._steps.record()}
