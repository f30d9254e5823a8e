"""What each rank tells `dist-repro verify`, through files in the launch's scratch folder."""

from __future__ import annotations

import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, ClassVar, TypedDict, cast

from dist_repro.process import secrets
from dist_repro.process.shutdown import before_exit
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.trace.lines import Record
from dist_repro.verify.inside import writes
from dist_repro.verify.plan import Plan
from dist_repro.verify.saves import File

#: Seconds after which a waiting rank kills itself. It may be on a host that verify cannot reach.
_WAIT = 60
#: In a launch's folder: the errors in our own code, and what loaders' workers have drawn.
ERRORS, WORKERS = "errors.txt", "workers.jsonl"
#: Begins the name under which a scheduler's state is recorded.
SCHEDULE = "schedule of "


@dataclass
class Report:
    """One rank's account of a launch. Its lists of numbers hold counts of steps done."""

    world_size: int
    virtual_ranks: int | None = None
    has_workers: bool = False
    #: Whether the script has no Run.
    watched: bool = False
    in_keras: bool = False
    #: Whether it writes checkpoints of its own, where it has been told to by `{dir}`.
    own_checkpoints: bool = False
    #: The steps done when this launch's first step began. -1 if a watched script went on with unknown weights.
    start: int | None = None
    steps_done: int = 0
    savable: list[int] = field(default_factory=list)
    pass_ends: list[int] = field(default_factory=list)
    evaluations: list[int] = field(default_factory=list)
    updates: list[int] = field(default_factory=list)
    #: Where the script itself saved, and whether it has also asked for periodic saves.
    own_saves: list[int] = field(default_factory=list)
    periodic: bool = True
    #: By path, the files that this rank has written, and those that it has only seen change.
    written: dict[str, File] = field(default_factory=dict)
    noticed: dict[str, File] = field(default_factory=dict)
    #: How many of its first updates a watched script has undone.
    warm_up: int = 0
    #: The batches in an epoch, or 0.
    epoch_length: int = 0
    #: The entries that hold arrays.
    weights: list[str] = field(default_factory=list)
    forgotten: list[str] = field(default_factory=list)
    #: The steps done at the newest checkpoint.
    saved: int | None = None
    handles_sigterm: bool = False
    terminated: bool = False
    waiting: bool = False


class Delivery(TypedDict, total=False):
    """The batch that a stock loader handed out for a step. Of Keras, only the position and the length are known."""

    dataset: str
    #: Which pass it is of, among all that this process has begun, and how many batches came before it in that.
    number: int
    position: int
    length: int
    indices: list[int] | None
    #: Whether the global generators moved as this pass was begun and ordered, and as this batch's samples were read.
    order_draws: bool
    samples_draw: bool
    has_workers: bool


class Draw(TypedDict):
    """Where the global generators stood after a line of the script had moved them."""

    line: str
    positions: dict[str, str]


class Evidence(TypedDict, total=False):
    """What the watcher adds to a step's record. It is never compared, but explains a difference."""

    #: Where the global generators stood at the first forward pass, and which have moved since the last update.
    generators: dict[str, str]
    drawn: list[str]
    #: All that moved them from the last update, or the launch's start, up to that forward pass.
    draws: list[Draw]
    #: The variables that held this step's batch during the last update already.
    ahead: list[str]
    loader: Delivery | None
    sharded: bool


def evidence_in(record: Record) -> Evidence:
    return cast(Evidence, record.get("evidence", {}))


class Reporter(Observer):
    """Reports each step of one rank, and stops where the plan says. A `Run` and the watcher each have one."""

    #: Whether the script has evaluated a model since the last step began.
    evaluated: ClassVar[bool] = False

    def __init__(self, plan: Plan, home: Path, rank: int, report: Report, settle: Callable[[], None]) -> None:
        """`settle` finishes what is being written, so that the kill finds the files as the plan expects."""
        self.report, self._plan, self._settle = report, plan, settle
        self._path = home / f"report-{rank:05d}.json"
        home.mkdir(parents=True, exist_ok=True)
        self._files = writes.current()
        report.written, report.noticed = self._files.written, self._files.noticed
        Reporter.evaluated = False

    def before_step(self, step: Step) -> None:
        self._files.seal(step.number)
        if Reporter.evaluated and self.report.start is not None:
            self.report.evaluations.append(step.number)
        Reporter.evaluated = False
        if step.number >= self._plan.stop_at or self.report.start == -1:
            self.wait_to_be_killed()

    def after_step(self, step: Step) -> None:
        if step.outcome is not Outcome.RAISED:
            self.report.steps_done = step.steps_done
            self.send()

    def send(self) -> None:
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(vars(self.report)))
        os.replace(partial, self._path)

    def terminate_if_due(self, step: Step) -> None:
        if step.number == self._plan.terminate_at:
            self.report.terminated = True
            self.send()
            os.kill(os.getpid(), signal.SIGTERM)

    def finish(self) -> None:
        """Call it as the script ends."""
        self._files.finish(self.report.steps_done)
        self.send()

    def wait_to_be_killed(self) -> None:
        self._files.finish(self.report.steps_done)
        self._settle()
        self.report.waiting = True
        self.send()
        time.sleep(_WAIT)
        os.kill(os.getpid(), signal.SIGKILL)


def trace_the_end(report: Report, record: Callable[[], None], reporter: Reporter | None) -> None:
    """Have the state traced as the script ends, since code after the loop may change it too."""
    pid = os.getpid()

    def at_exit() -> None:
        if os.getpid() != pid:
            return
        if reporter:
            reporter.finish()
        if not report.terminated:
            with suppress(Exception):  # the script may have freed its model, or taken its process group down
                record()

    before_exit("watcher", at_exit)


def read_reports(run: Path) -> list[Report]:
    return [Report(**json.loads(path.read_bytes())) for path in sorted(run.glob("report-*.json"))]


def report_error(launch: str, text: str) -> None:
    with open(os.path.join(launch, ERRORS), "a", errors="replace") as file:
        file.write(secrets.masked(text))
