"""Notices gradient accumulation whose counter starts again at a resume, as in `enumerate(run.steps(loader))`.

The late update may come long after the steps that a resume repeats, so those do not show it.
"""

from __future__ import annotations

from dist_repro.errors import warn
from dist_repro.process.steps import Outcome, Step
from dist_repro.run.interfaces import Detector
from dist_repro.run.loop_place import SavedPlace, SavedUpdates

_IRREGULAR = 0


class UpdatePeriod(Detector):
    """Learns how many steps lie between two updates of one pass, and warns if the resumed pass departs from that."""

    def restart(self, saved: SavedPlace, *, exact: bool) -> None:
        then = (exact and saved.get("updates")) or SavedUpdates(period=None, since=0, updated=False, flushes=False)
        self._period = then["period"]
        #: Steps of this pass since its last update, and whether it has had one.
        self._since = then["since"]
        self._updated = then["updated"]
        #: Whether a pass has ended with an early update, as under `or i + 1 == len(loader)`.
        self._flushes = then["flushes"]
        self._in_resumed_pass = bool(self._since or self._updated)
        #: The steps without an update on either side of the resume, and whether the second count is final.
        self._before, self._after, self._counted = self._since, 0, not self._since
        self._ended_unflushed = False

    def notes(self, *, by_hand: bool) -> SavedPlace:
        updates = SavedUpdates(period=self._period, since=self._since, updated=self._updated, flushes=self._flushes)
        return {"updates": updates}

    def after_step(self, step: Step) -> None:
        if step.outcome is not Outcome.FINISHED:
            return
        updates = "update" in step.work
        self._since += 1
        if not self._counted:
            self._after += 1
            self._counted = updates or step.ends_pass
        elif updates and self._updated and not step.ends_pass:
            self._period = self._since if self._period in (None, self._since) else _IRREGULAR
        elif updates and self._updated and self._period:
            self._flushes |= self._since < self._period
        if step.ends_pass:
            self._ended_unflushed |= self._in_resumed_pass and not updates
            self._since, self._updated, self._in_resumed_pass = 0, False, False
        elif updates:
            self._since, self._updated = 0, True
        if self._period and self._period > 1 and self._counted:
            self._check(self._period)

    def _check(self, period: int) -> None:
        late = self._before % period > 0 and self._after <= period < self._before + self._after
        if late or (self._ended_unflushed and self._flushes):
            self._period = _IRREGULAR
            warn(
                f"This loop updates every {period} steps, but an update of the resumed epoch came late or not at all, "
                "so the resume is not exact. A counter of batches has started from 0 again. Put `enumerate` inside, "
                "as in `for i, batch in run.steps(enumerate(loader))`, or count with loader.position."
            )
        self._before = 0
