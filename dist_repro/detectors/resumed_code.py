"""Notices code of the script that a resume has run twice, has skipped, or lacks."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Collection

from dist_repro.detectors.readings import Key, Reading, Readings, listed, verdict
from dist_repro.errors import warn
from dist_repro.objects import user_frames
from dist_repro.state.registry import Registry

#: So many gaps between steps must all change a value. One could be the turn of something periodic.
_GAPS = 2


def in_for_statement() -> bool:
    """Whether the script is beginning a `for` loop. If it calls `next` instead, it may be in a loop's body already."""
    frame = next(user_frames(), None)
    if frame is None or frame.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("GET_ITER", "FOR_ITER")


class EpochTop:
    """Notices code before the inner loop that changes the state again when a resume enters that loop a second time.

    It is made as a checkpoint from inside an epoch has been loaded. An unbroken run does not leave the loop there, so
    the loop must be taken up with the state that was loaded. Only one rank `warns`.
    """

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


class SkippedCode:
    """Notices code after `with run.step():` that changes a model or an optimizer, and that a resume has skipped.

    It is made as a checkpoint from the end of such a block has been loaded. Only one rank `warns`.
    """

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


class ReplacedCode:
    """Notices a layer, function or transform that the saved run had replaced, and that the resumed one has not."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # The objects are held, so that no new one can get the id of an old one.
        self._held = self._originals()

    def _originals(self) -> dict[Key, object]:
        return {
            Key(name, place): code
            for name, entry in self._registry.all_entries().items()
            if entry.attributes and (places := self._registry.replaced.get(name))
            for place, code in entry.attributes.originals(places).items()
        }

    def check(self, idle: Collection[str]) -> None:
        """Call it after the first step, which has not read the `idle` loaders. The script has had its chance by now."""
        now = self._originals()
        if lost := [key for key, code in now.items() if key.entry not in idle and self._held.get(key) is code]:
            warn(
                f"The saved run had replaced {listed(lost)}, but a checkpoint holds no code, so this run has "
                "the original. If training uses it, the resume is not exact. Replace it after a resume too, as with "
                "`if epoch >= 3` in place of `if epoch == 3`."
            )
