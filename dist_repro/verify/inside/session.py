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
        #: Reads the weights as the launch ends. It is told whether the script is about to be killed.
        self._final: Callable[[bool], dict[str, str]] = lambda _: {}
        self._warm_up = plan.warm_up if plan else 0
        self._first_weights: object = None
        self._last_weights: object = None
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

    def note_evaluations(self, owner: object, name: str, evaluates: Callable[..., bool]) -> None:
        """Have each call of a method with such arguments count as an evaluation, also in a script with a Run."""
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def noting(*args: object, **kwargs: object) -> object:
            if evaluates(*args, **kwargs):
                Reporter.evaluated = True
            return stock(*args, **kwargs)

        if self.plan:
            setattr(owner, name, noting)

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
        """Stop here if the plan says so."""
        if self._warm_up:
            return
        if self.plan and self.number is None:
            writes.current().seal(None)
        # The script may have skipped the last update, as a gradient scaler does.
        step = self._stepper.progress.step or self._stepper.begin()
        if self._reporter:
            self._reporter.terminate_if_due(step)

    def add(self, record: Record, final: Callable[[bool], dict[str, str]]) -> None:
        """End the step with the record of its update."""
        if self._warm_up:
            self._warm_up -= 1
            return
        step, self._final = self._stepper.progress.step or self._stepper.begin(), final
        if self.number is None:
            step.number = self._start(record)
        self._notice_warm_up(step.number, record)
        self._writer.add(step.number, record, is_step=True)
        self.report.weights = [name for name in record["after"] if name != "reduced gradients"]
        self.report.handles_sigterm = callable(signal.getsignal(signal.SIGTERM))
        self._stepper.end(Outcome.FINISHED)

    def _notice_warm_up(self, number: int, record: Record) -> None:
        """The updates so far were only a warm-up if the script has put its first weights back."""
        weights = record["before"].get("weights")
        if not number:
            self._first_weights = weights
        elif weights == self._first_weights and weights != self._last_weights:
            self.report.warm_up = self.report.warm_up or number
        self._last_weights = record["after"]["weights"]

    def _record_end(self, *, is_killed: bool) -> None:
        if self.active and self.number:
            final = self._final(is_killed)
            self.report.weights += final.keys() - set(self.report.weights)
            self._writer.add(self.number, {"saved end": final}, is_step=False)

    def _start(self, record: Record) -> int:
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
            settle = functools.partial(self._record_end, is_killed=True)
            self._reporter = Reporter(self.plan, self.home, self.rank, self.report, settle)
            self._stepper.before = self._stepper.after = [self._reporter]
        reports.trace_the_end(self.report, functools.partial(self._record_end, is_killed=False), self._reporter)
        return start

    def _find_step(self, record: Record) -> int:
        """The step at which the straight run had these weights, or -1.

        It looks after each update too, since some models get their weights only in their first step.
        """
        from dist_repro.storage.local import LocalFolder
        from dist_repro.trace.segments import History

        assert self.plan and self.plan.straight
        events = History(LocalFolder(Path(self.plan.straight)), self.rank).events()
        last = self.plan.killed_at + self.plan.warm_up  # a script may warm up only when it starts afresh
        steps = [(step, then) for step, then in events if step <= last and "before" in then]
        for kind in ("before", "after"):
            same = [(step, then) for step, then in steps if then[kind].get("weights") == record[kind].get("weights", 0)]
            if same:
                return max((then[kind] == record[kind], step) for step, then in same)[1]
        return -1


@functools.cache
def current() -> Session:
    return Session()
