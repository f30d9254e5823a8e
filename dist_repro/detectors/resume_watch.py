"""Watches a resumed script's first steps for what a repeated step would show, since a kill may have left none."""

from __future__ import annotations

import weakref
from collections.abc import Collection

from dist_repro.data.passes import Passes
from dist_repro.data.reader import Reader
from dist_repro.detectors.readings import Readings
from dist_repro.detectors.resumed_code import EpochTop, ReplacedCode, SkippedCode, in_for_statement
from dist_repro.errors import warn
from dist_repro.process.steps import Outcome, Step
from dist_repro.run import schedule_gaps
from dist_repro.run.core import RunCore
from dist_repro.run.interfaces import Detector
from dist_repro.run.loop_place import Loop, SavedPlace

_SCHEDULE_REMEDIES = {
    schedule_gaps.IN_A_PASS: "Step it inside the step, or after the inner loop.",
    schedule_gaps.AFTER_A_PASS: "Step it after the inner loop, and before run.save().",
}


class ResumeWatch(Detector):
    """Runs the checks that apply to the place where a checkpoint was saved."""

    def __init__(self, core: RunCore) -> None:
        self._cluster, self._registry, self._tracer = core.cluster, core.registry, core.tracer
        self._inbox, self._place, self._progress = core.inbox, core.place, core.progress
        self._hooked: list[Reader] = []

    def restart(self, saved: SavedPlace, *, exact: bool) -> None:
        self._saved = saved
        self._top: EpochTop | None = None
        self._skipped: SkippedCode | None = None
        self._code: ReplacedCode | None = None
        self._unhook()
        loop = saved.get("loop")
        #: In a loop that goes on in its middle: what training had changed in counters and metrics.
        self._moved_on = self._registry.moved_on() if exact and loop and loop["taken"] else []
        #: Whether the schedulers' moves across the resume are still to be compared with their usual ones.
        self._checks_schedules = True
        #: Whether a step has ended, and no other has begun.
        self._after_step = False

    def resumed(self, call: str) -> None:
        # Rank 0 decides, since it alone warns and all ranks must read the state alike.
        if self._cluster.agree(call, self._tracer.has_record, lambda by_rank: by_rank[0]):
            return
        saved, registry, warns = self._saved, self._registry, self._cluster.rank == 0
        in_loop = (loop := saved.get("loop")) and not loop["ended"]
        entered = [e.reader for e in registry.loaders.values() if e.reader.passes.name in saved.get("entered", ())]
        readings = Readings(registry)
        if in_loop or entered:
            loaded = readings.take(list(readings.entries))
            self._top = EpochTop(readings, loaded, warns=warns)
        else:
            loaded = readings.take(readings.trained if saved.get("after block") else [])
        if saved.get("after block"):
            self._skipped = SkippedCode(readings, loaded, warns=warns)
        if warns and any(registry.replaced.values()):
            self._code = ReplacedCode(registry)
        if not in_loop:
            self._wait_for_passes(entered)

    def _wait_for_passes(self, readers: list[Reader]) -> None:
        """In a loop without `run.steps`, only a loader shows that the saved loop is taken up."""
        loop_resumed, loaders = weakref.WeakMethod(self._loop_resumed), [reader.passes for reader in readers]

        def pass_opened() -> None:
            if (method := loop_resumed()) and in_for_statement():
                method(loaders)

        self._hooked = readers
        for reader in readers:
            reader.on_open["resume"] = pass_opened

    def _unhook(self) -> None:
        while self._hooked:
            self._hooked.pop().on_open.pop("resume", None)

    def _idle(self, read: Collection[Passes]) -> list[str]:
        """The loaders that training does not read, such as one for validation. What changes in them does no harm."""
        return [name for name, entry in self._registry.loaders.items() if entry.reader.passes not in read]

    def loop_opened(self, loop: Loop) -> None:
        if loop.resumed:
            self._loop_resumed(loop.loaders)

    def _loop_resumed(self, loaders: Collection[Passes]) -> None:
        if self._top and self._top.loop_resumed(self._idle(loaders)):
            self._checks_schedules = False  # the user has been told of this resume already

    def before_step(self, step: Step) -> None:
        self._after_step = False
        self._unhook()
        if self._top and self._place.began_epoch:
            self._top.epoch_began()
        if self._skipped:
            self._skipped.step_begins()
        if self._checks_schedules:
            self._check_schedules()
        if self._moved_on:
            self._check_for_resets()

    def _check_schedules(self) -> None:
        """Warn of a scheduler that has moved otherwise across the resume than it does in such a gap."""
        gaps = self._place.gaps
        if gaps.across_resume is None or self._tracer.has_record():
            self._checks_schedules = False
            return
        kind, moves = gaps.across_resume
        if kind not in gaps.usual:
            return
        self._checks_schedules = False
        for name, move in moves.items():
            if (expected := gaps.usual[kind].get(name)) not in (None, move):
                warn(
                    f"state[{name!r}] takes {expected} step(s) {kind}, but took {move} across the resume, so the "
                    f"resume is not exact. {_SCHEDULE_REMEDIES[kind]}"
                )

    def _check_for_resets(self) -> None:
        """Warn of counters and metrics that the script has reset between the resume and its first step."""
        moved_on, self._moved_on = self._moved_on, []
        if self._place.loop is None or not self._place.loop.resumed:
            return
        still = self._registry.moved_on()
        if reset := [name for name in moved_on if name not in still]:
            if self._top:
                self._top.drop()
            warn(
                f"The script has reset {', '.join(reset[:3])} since run.resume(), so the resumed epoch lacks the "
                "steps before the save. Reset it after the inner loop, and not before it."
            )

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            return
        self._after_step = True
        if self._top:
            self._top.step_ended()
        if self._skipped:
            self._skipped.step_ended()
        if code := self._code:
            self._code = None
            code.check(self._idle(self._inbox.used))

    def notes(self, *, by_hand: bool) -> SavedPlace:
        at_step_end = self._progress.step is not None or (self._after_step and not by_hand)
        return {
            "entered": [p.name for p in self._inbox.own if p.training and (p.unfinished() or p.unstepped_batches())],
            "after block": at_step_end and not self._place.in_steps_loop,
        }
