"""One rank under `dist-repro verify`: it reports each step, and waits to be killed where the plan says."""

from __future__ import annotations

import json
import os
import signal
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Callable

from dist_repro.job import current
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.process.verify_plan import Plan
from dist_repro.run.save_policy import SavePolicy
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


class Agent(Observer):
    def __init__(self, plan: Plan, home: Path, registry: Registry, policy: SavePolicy) -> None:
        job = current()
        self._plan, self._registry, self._policy = plan, registry, policy
        #: What must be finished before the kill, so that the checkpoint and the trace are as the plan expects.
        self.before_kill: list[Callable[[], None]] = []
        self._path = home / f"report-{job.rank:05d}.json"
        has_workers = any(hasattr(loader.target, "num_workers") for loader in registry.loaders.values())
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

    def wait_to_be_killed(self) -> None:
        for finish in self.before_kill:
            finish()
        self._report.waiting = True
        self._send()
        time.sleep(_WAIT)
        os.kill(os.getpid(), signal.SIGKILL)

    def before_step(self, step: Step) -> None:
        if step.number >= self._plan.stop_at:
            self.wait_to_be_killed()
        if self._watch is None:
            self._report.start = step.number
            self._watch = Watch(self._registry)

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            return
        report = self._report
        report.steps_done = step.steps_done
        if step.may_save and step.outcome is Outcome.FINISHED:
            report.savable.append(step.steps_done)
        if step.ends_pass:
            report.pass_ends.append(step.steps_done)
        report.forgotten = self._watch.changed() if self._watch else []
        self._send()
        if step.steps_done == self._plan.save_at:
            self._policy.request()
