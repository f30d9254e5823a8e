"""One rank under `dist-repro verify`: it reports each step, and waits to be killed where the plan says."""

from __future__ import annotations

import json
import os
import signal
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from dist_repro.job import current
from dist_repro.process.verify_plan import Plan
from dist_repro.state.registry import Registry
from dist_repro.verify.untracked import Watch

#: Seconds after which a waiting rank kills itself. It may be on a host that verify cannot reach.
_WAIT = 60


@dataclass
class Report:
    world_size: int
    virtual_ranks: int | None
    has_workers: bool
    #: The steps done when this launch's first step began.
    start: int | None = None
    steps_done: int = 0
    #: The counts of steps done at which a save is possible, and those at which a pass over a loader had ended.
    savable: list[int] = field(default_factory=list)
    pass_ends: list[int] = field(default_factory=list)
    forgotten: list[str] = field(default_factory=list)
    #: The steps done at the newest checkpoint.
    saved: int | None = None
    waiting: bool = False


def read_reports(run: Path) -> list[Report]:
    return [Report(**json.loads(path.read_bytes())) for path in sorted(run.glob("report-*.json"))]


class Agent:
    def __init__(self, plan: Plan, home: Path, registry: Registry) -> None:
        job = current()
        self._plan, self._registry = plan, registry
        self._path = home / f"report-{job.rank:05d}.json"
        has_workers = any(hasattr(source, "num_workers") for source in registry.sources.values())
        self._report = Report(job.world_size, registry.virtual_ranks, has_workers)
        self._watch: Watch | None = None
        self._send()

    def _send(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self._report)))
        os.replace(partial, self._path)

    def saved(self, steps_done: int) -> None:
        self._report.saved = steps_done

    def stops_at(self, step: int) -> bool:
        return step >= self._plan.stop_at

    def wait_to_be_killed(self) -> None:
        self._report.waiting = True
        self._send()
        time.sleep(_WAIT)
        os.kill(os.getpid(), signal.SIGKILL)

    def begin(self, step: int) -> None:
        if self._watch is None:
            self._report.start = step
            self._watch = Watch(self._registry)

    def end(self, steps_done: int, *, may_save: bool, pass_ended: bool) -> bool:
        """Whether a save falls due."""
        report = self._report
        report.steps_done = steps_done
        report.savable += [steps_done] * may_save
        report.pass_ends += [steps_done] * pass_ended
        report.forgotten = self._watch.changed() if self._watch else []
        self._send()
        return steps_done == self._plan.save_at
