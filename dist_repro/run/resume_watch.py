"""Watches a resumed script's first steps for what a repeated step would show, since a kill may have left none."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from dist_repro.data.position import Position
from dist_repro.run.epoch_top import EpochTop, in_for_statement
from dist_repro.run.readings import Readings
from dist_repro.run.replaced_code import ReplacedCode
from dist_repro.run.schedule_gaps import ScheduleGaps
from dist_repro.run.skipped_code import SkippedCode
from dist_repro.state.registry import Registry


class ResumeWatch:
    """Runs the checks that apply to the `place` where a checkpoint was saved. They warn only if it `speaks`."""

    def __init__(self, registry: Registry, place: Mapping[str, Any], gaps: ScheduleGaps, *, speaks: bool) -> None:
        self._loaders, self._gaps = registry.loaders, gaps
        in_loop = (loop := place.get("loop")) and not loop["ended"]
        entered = [e.reader for e in self._loaders.values() if e.reader.position.name in place.get("entered", ())]
        readings, in_epoch, after_block = Readings(registry), in_loop or entered, place.get("after block")
        loaded = readings.take(list(readings.entries) if in_epoch else readings.trained if after_block else [])
        self._top = EpochTop(readings, loaded, speaks=speaks) if in_epoch else None
        self._skipped = SkippedCode(readings, loaded, speaks=speaks) if after_block else None
        self._code = ReplacedCode(registry) if speaks and any(registry.replaced.values()) else None
        watch, positions = weakref.ref(self), [reader.position for reader in entered]

        def pass_opened() -> None:
            if (alive := watch()) and in_for_statement():
                alive.loop_resumed(positions)

        self._hooked = [] if in_loop else entered
        for reader in self._hooked:
            reader.on_open["resume"] = pass_opened

    def _idle(self, read: Collection[Position]) -> list[str]:
        """The loaders that training does not read, such as one for validation. What changes in them does no harm."""
        return [name for name, entry in self._loaders.items() if entry.reader.position not in read]

    def loop_resumed(self, positions: Collection[Position]) -> None:
        if self._top and self._top.loop_resumed(self._idle(positions)):
            self._gaps.skip_resume()

    def reset_was_told(self) -> None:
        if self._top:
            self._top.drop()

    def step_begins(self, *, new_epoch: bool) -> None:
        while self._hooked:
            self._hooked.pop().on_open.pop("resume", None)
        if self._top and new_epoch:
            self._top.epoch_began()
        if self._skipped:
            self._skipped.step_begins()

    def step_ended(self, used: Collection[Position]) -> None:
        if self._top:
            self._top.step_ended()
        if self._skipped:
            self._skipped.step_ended()
        if code := self._code:
            self._code = None
            code.check(self._idle(used))
