"""Notices code after `with run.step():` that changes a model or an optimizer, and that a resume has skipped."""

from __future__ import annotations

from dist_repro.detectors.readings import Key, Reading, Readings, listed, verdict
from dist_repro.errors import warn

#: So many gaps between steps must all change a value. One could be the turn of something periodic.
_GAPS = 2


class SkippedCode:
    """Made as a checkpoint from the end of such a block has been loaded. Only one rank `warns`."""

    def __init__(self, readings: Readings, loaded: Reading, *, warns: bool) -> None:
        self._readings, self._warns = readings, warns
        self._opening = {key: value for key, value in loaded.items() if key.entry in readings.trained}
        #: What the script left alone before the first step, and has changed in each gap since.
        self._missed: list[Key] | None = None
        self._gaps_left = _GAPS

    def step_ended(self) -> None:
        if self._gaps_left:
            self._opening = self._readings.take_again(self._opening)

    def step_begins(self) -> None:
        if not self._gaps_left:
            return
        then, now = self._opening, self._readings.take_again(self._opening)
        changed = set(self._readings.changed(then, now))
        if self._missed is None:
            # A number that was set to the value it had is another object, and shows that the code has run.
            self._missed = [key for key in now if (now[key] is then[key] if key.place else key not in changed)]
            return
        self._missed, self._gaps_left = [key for key in self._missed if key in changed], self._gaps_left - 1
        # `ResumeWatch` tells of a scheduler.
        scheduled = any(self._readings.entries[key.entry].schedule_step() is not None for key in self._missed)
        if self._missed and self._warns and not self._gaps_left and not scheduled:
            warn(
                f"The script changes {listed(self._missed)} after each `with run.step():` block. The checkpoint was "
                "saved as the block ended, so this resume has skipped one such change. "
                + verdict(self._missed, "Move that code into the block.")
            )
