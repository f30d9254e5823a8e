"""Drives the steps of a script that has no Run, one for each update. It saves nothing and seeds nothing."""

from __future__ import annotations

import functools
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Callable

from dist_repro.process.steps import Outcome, Progress
from dist_repro.run.stepper import Stepper
from dist_repro.trace.lines import Header, Record
from dist_repro.verify import plan as plans
from dist_repro.verify import reports
from dist_repro.verify.inside import writes
from dist_repro.verify.reports import Report, Reporter

#: In a launch's scratch folder: the trace.
_HOME = "watched"


def _place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    from dist_repro.cluster import launchers

    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    launch = launchers.detect()
    return (launch.rank, launch.world_size) if launch else (0, 1)


class Session:
    def __init__(self) -> None:
        self.plan = plan = plans.current()
        self.home = Path(plan.scratch, _HOME) if plan else Path(os.environ[plans.TRACE])
        self.active = True
        self._stepper = Stepper(Progress())
        self._reporter: Reporter | None = None
        self.rank = 0
        self.report = Report(1, watched=True, own_checkpoints=True)
        #: What takes the watchers' hooks away again.
        self.undo: list[Callable[[], None]] = []

    @property
    def number(self) -> int | None:
        """The number of the step in progress or the next. Only the end of a launch's first one tells which that is."""
        return None if self.report.start is None else self._stepper.progress.steps_done

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Catch and report an error of ours, which ends the watching and never the script."""
        try:
            yield
        except Exception:
            self.active = False
            if self.plan:
                reports.report_error(self.plan.scratch, traceback.format_exc())
            else:
                print(f"dist_repro has failed, so the trace ends here.\n{traceback.format_exc()}", file=sys.stderr)

    def patch(self, owner: object, name: str, replacement: Callable[..., object]) -> None:
        """Replace `owner.name` until the session stops. The replacement gets the stock function as first argument."""
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def patched(*args: object, **kwargs: object) -> object:
            return replacement(stock, *args, **kwargs)

        def undo() -> None:
            if getattr(owner, name) is patched:
                setattr(owner, name, stock)

        if self.active:
            setattr(owner, name, patched)
            self.undo.append(undo)

    def stop(self) -> None:
        self.active = False
        while self.undo:
            self.undo.pop()()

    def before_update(self) -> None:
        """Note any checkpoint that the script has written, and stop here if the plan says so."""
        if self.plan:
            writes.current().seal(self.number)
        # The script may have skipped the last update, as a gradient scaler does.
        step = self._stepper.progress.step or self._stepper.begin()
        if self._reporter:
            self._reporter.terminate_if_due(step)

    def add(self, record: Record, final: Callable[[], dict[str, str]]) -> None:
        """End the step with the record of its update. `final` reads the weights as the process ends."""
        step = self._stepper.progress.step or self._stepper.begin()
        if self.number is None:
            step.number = self._start(record, final)
        self._writer.add(step.number, record, is_step=True)
        self.report.weights = [name for name in record["after"] if name != "reduced gradients"]
        self.report.handles_sigterm = callable(signal.getsignal(signal.SIGTERM))
        self._stepper.end(Outcome.FINISHED)

    def _start(self, record: Record, final: Callable[[], dict[str, str]]) -> int:
        from dist_repro.startup.environments import environment
        from dist_repro.storage.local import LocalFolder
        from dist_repro.trace.segments import Writer

        self.rank, ranks = _place()
        self.report.world_size = ranks
        self.report.start = self._find_step(record) if self.plan and self.plan.straight else 0
        start = max(0, self.report.start)
        about = Header(seed=None, start=start, ranks=ranks, environment=environment(), watched=True)
        self._writer = Writer(LocalFolder(self.home), self.rank, 1, about, stay_open=True)
        if self.plan:
            files = writes.current()
            self.report.written, self.report.noticed = files.written, files.noticed
            self._reporter = Reporter(
                self.plan, self.home, self.rank, self.report, settle=lambda: files.finish(self.report.steps_done)
            )
            self._stepper.before = self._stepper.after = [self._reporter]

        def record_end() -> None:
            if self.active and self.number:
                if self._reporter:
                    writes.current().finish(self.number)
                    self._reporter.send()
                self._writer.add(self.number, {"saved end": final()}, is_step=False)

        reports.trace_the_end(self.report, record_end)
        return start

    def _find_step(self, record: Record) -> int:
        """The step at which the straight run had these weights, or -1.

        It looks after each update too, since some models get their weights only in their first step.
        """
        from dist_repro.storage.local import LocalFolder
        from dist_repro.trace.segments import History

        assert self.plan and self.plan.straight
        events = History(LocalFolder(Path(self.plan.straight)), self.rank).events()
        steps = [(step, then) for step, then in events if step <= self.plan.killed_at and "before" in then]
        for kind in ("before", "after"):
            same = [(step, then) for step, then in steps if then[kind].get("weights") == record[kind].get("weights", 0)]
            if same:
                return max((then[kind] == record[kind], step) for step, then in same)[1]
        return -1


@functools.cache
def current() -> Session:
    return Session()
