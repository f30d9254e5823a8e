"""Notices code before the inner loop that changes the state again when a resume enters that loop a second time.

An unbroken run does not leave the loop there. So the loop must be taken up with the state that was loaded.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Collection

from dist_repro.detectors.readings import Key, Reading, Readings, listed, verdict
from dist_repro.errors import user_frames, warn


def in_for_statement() -> bool:
    """Whether the script is beginning a `for` loop. If it calls `next` instead, it may be in a loop's body already."""
    frame = next(user_frames(), None)
    if frame is None or frame.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("GET_ITER", "FOR_ITER")


class EpochTop:
    """Made as a checkpoint from inside an epoch has been loaded. Only one rank `warns`."""

    def __init__(self, readings: Readings, loaded: Reading, *, warns: bool) -> None:
        self._readings, self._loaded, self._warns = readings, loaded, warns
        #: What had changed when the loop was taken up, and then those of it that may be mere counters.
        self._changed: Reading = {}
        self._counters: Reading = {}

    def loop_resumed(self, idle: Collection[str]) -> bool:
        """The saved loop is taken up, without the `idle` loaders. Returns whether weights or a schedule changed."""
        loaded, self._loaded = self._loaded, {}
        now = self._readings.take_again(loaded)
        self._changed |= {key: now[key] for key in self._readings.changed(loaded, now) if key.entry not in idle}
        return self._tell([key for key in self._changed if not key.place and key.entry in self._readings.trained])

    def step_ended(self) -> None:
        """A number that the first step has written anew did no harm."""
        changed, self._changed, self._loaded = self._changed, {}, {}
        if changed:
            readings = self._readings
            now = readings.numbers({key.entry for key in changed})
            self._counters = {key: value for key, value in changed.items() if not key.place or now.get(key) is value}
            self._tell([key for key in self._counters if key.entry in (*readings.loaders, *readings.trained)])

    def epoch_began(self) -> None:
        """A counter that has moved again counts epochs. One that has not may count launches."""
        counters, self._counters = self._counters, {}
        self._tell(self._readings.changed(counters, self._readings.take_again(counters)))

    def drop(self) -> None:
        """Forget the recorded changes, so that they are not reported twice."""
        self._changed, self._counters = {}, {}

    def _tell(self, keys: list[Key]) -> bool:
        if keys:
            self.drop()
            if self._warns:
                warn(
                    f"The script changed {listed(keys)} between the resume and the loop that was saved: code at the "
                    "top of an epoch runs again after a resume. "
                    + verdict(keys, "Move the change after the inner loop, or compute the value from the epoch.")
                )
        return bool(keys)
