"""Runs a command straight, again, and killed and resumed, and says what held."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, NamedTuple

from dist_repro.diff import causes, runs
from dist_repro.diff.report import Difference
from dist_repro.process.verify_plan import Plan
from dist_repro.verify import commands, launches
from dist_repro.verify.launches import Outcome, Undecided

EXACT, NOT_EXACT, UNDECIDED, NOT_RUN = "exact", "not exact", "could not tell", "not run"

#: Stand-ins for two random values of PYTHONHASHSEED, so that a failure can be repeated with one of them.
_HASH_SEEDS = ("20151", "20152")


class Counts(NamedTuple):
    """Before and after the kill. None is as the command has it."""

    before: int | None = None
    after: int | None = None


class Options(NamedTuple):
    command: Sequence[str]
    ranks: Counts
    workers: Counts
    steps: int
    kill_at: int | None
    timeout: float


@dataclass
class Check:
    name: str
    title: str
    verdict: str = NOT_RUN
    detail: str = ""
    first_difference: Difference | None = None


@dataclass
class Result:
    checks: list[Check]
    #: Why it could not tell.
    reason: str | None = None
    forgotten: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def first_difference(self) -> Difference | None:
        return next((check.first_difference for check in self.checks if check.first_difference), None)

    @property
    def verdict(self) -> str:
        if self.first_difference:
            return NOT_EXACT
        return EXACT if all(check.verdict == EXACT for check in self.checks) else UNDECIDED


class Driver:
    def __init__(self, options: Options, scratch: Path, announce: Callable[[str, int], Callable[[int], None]]) -> None:
        """`announce(title, steps)` is called before each launch, and what it returns with the steps done."""
        self._options, self._scratch, self._announce = options, scratch, announce
        commands.with_ranks(options.command, options.ranks.before)
        self._free_hashing = os.environ.get("PYTHONHASHSEED", "") in ("", "random")
        # A script that calls init() without a seed would draw another one in each launch.
        self._variables = {"DIST_REPRO_SEED": os.environ.get("DIST_REPRO_SEED", "0")}
        self._killed: Outcome | None = None
        ranks, workers = options.ranks, options.workers
        self._checks: list[tuple[Check, Callable[[Check], None]]] = [
            (Check("replicas", "Replicas stay equal"), self._replicas),
            (Check("rerun", "Run again"), self._rerun),
            (Check("resume", "Killed and resumed"), self._resume),
        ]
        if workers.after != workers.before:
            self._checks.append((Check("workers", f"Resumed with {workers.after} loader workers"), self._on_workers))
        if ranks.after != ranks.before:
            self._checks.append((Check("ranks", f"Resumed on {ranks.after} processes"), self._on_ranks))

    def run(self) -> Result:
        """It stops at the first check that does not hold: the later ones build on it."""
        result = Result([check for check, _ in self._checks])
        check = result.checks[0]
        try:
            self._straight = self._launch("The straight run", "straight")
            result.forgotten = self._straight.forgotten
            self._choose_points()
            for check, perform in self._checks:
                perform(check)
                check.verdict = NOT_EXACT if check.first_difference else EXACT
                if check.first_difference:
                    break
        except Undecided as reason:
            check.verdict, result.reason = UNDECIDED, str(reason)
        if result.verdict == EXACT and result.forgotten:
            result.notes.append(
                f"Training changes what is not in `state`: {', '.join(result.forgotten)}. That made no difference in "
                "these steps, but a resume loses it."
            )
        return result

    def _launch(self, title: str, folder: str, *, ranks: int | None = None, **changes: Any) -> Outcome:
        options = self._options
        hash_seed = _HASH_SEEDS[0] if self._free_hashing else None
        plan = Plan(str(self._scratch / folder), options.steps, None, options.workers.before, hash_seed)._replace(
            **changes
        )
        command = commands.with_ranks(options.command, ranks or options.ranks.before)
        on_step = self._announce(title, plan.stop_at)
        return launches.launch(title, command, plan, self._variables, options.timeout, on_step)

    def _choose_points(self) -> None:
        """Pending, and after a pass has ended if one does, so that state which changes only then has changed. The save
        comes a little before the kill, so that the resume also has steps to repeat."""
        report, wanted = self._straight.report, self._options.kill_at
        start, done = report.start or 0, report.steps_done
        kill_at = done - max(1, (done - start) // 4)
        if report.pass_ends and report.pass_ends[0] + 3 < done:
            kill_at = max(kill_at, report.pass_ends[0] + 3)
        self._kill_at = kill_at if wanted is None else wanted
        if self._kill_at >= done:
            raise Undecided(
                f"The command ended after {done} steps, before the kill point, step {self._kill_at}. Lower --kill-at."
            )
        possible = [count for count in report.savable if count <= self._kill_at]
        if not possible:
            raise Undecided(
                f"The command took {done - start} step(s), and no checkpoint can be saved before a kill at step "
                f"{self._kill_at}. Let it train for longer."
            )
        self._save_at = max(possible, key=lambda n: (n < self._kill_at, n not in report.pass_ends, n))

    def _compare(self, check: Check, other: Outcome) -> None:
        straight = self._straight
        report = runs.compare_traces(straight.home, other.home, forgotten=straight.forgotten)
        check.first_difference = report.first_difference
        check.detail = check.detail or f"{report.steps} steps on {len(report.ranks)} rank(s)"
        ours, theirs = straight.report.steps_done, other.report.steps_done
        if report.first_difference is None and ours != theirs:
            check.first_difference = Difference(
                min(ours, theirs),
                report.ranks,
                "batch",
                [],
                f"the number of steps ({ours} against {theirs})",
                "length",
                "The end of training depends on the clock, or on a counter that is not in `state`. Loop with "
                "run.steps(total), or with `for epoch in range(loader.epoch, epochs)`.",
            )
        expected = ours - (straight.report.start or 0)
        complete = [outcome.steps == expected for outcome in report.by_rank.values()]
        if check.first_difference is None and (report.notes or not all(complete)):
            raise Undecided("The traces lack some steps or ranks. Make sure that the scratch directory has space.")

    def _replicas(self, check: Check) -> None:
        report = self._straight.report
        check.detail = f"{report.world_size} process(es)"
        if drift := runs.first_drift(runs.histories(self._straight.home)):
            step, name, ranks = drift
            where = f"the weights of state[{name!r}], between ranks"
            check.first_difference = Difference(step, ranks, "state", [name], where, *causes.drift(ranks))

    def _rerun(self, check: Check) -> None:
        hash_seed = _HASH_SEEDS[1] if self._free_hashing else None
        self._compare(check, self._launch("The second run", "again", hash_seed=hash_seed))
        found = check.first_difference
        if found and self._free_hashing and found.cause != "seed":
            probe = Check("", "")
            self._compare(probe, self._launch("A run with the first one's PYTHONHASHSEED", "probe"))
            if probe.first_difference is None:
                found.cause, found.explanation = causes.HASH_SEED

    def _resume(self, check: Check, *, ranks: int | None = None, **changes: Any) -> None:
        if self._killed is None:
            self._killed = self._launch("The run to be killed", "killed", stop_at=self._kill_at, save_at=self._save_at)
            if not self._killed.report.waiting:
                raise Undecided(f"The run to be killed ended before the kill point, step {self._kill_at}.")
        saved = self._killed.report.saved
        shutil.copytree(self._scratch / "killed", self._scratch / check.name)
        resumed = self._launch("The resumed run", check.name, ranks=ranks, **changes)
        if resumed.report.start != saved:
            raise Undecided(
                f"The resumed run began at step {resumed.report.start}, and not from its newest checkpoint. Call "
                "run.resume() without arguments before training."
            )
        check.detail = f"killed at step {self._kill_at}, resumed at {saved}"
        self._compare(check, resumed)

    def _on_workers(self, check: Check) -> None:
        if not self._straight.report.has_workers:
            raise Undecided(
                "--workers sets those of a dist_repro.torch.DataLoader, and `state` holds none. Leave it out."
            )
        self._resume(check, workers=self._options.workers.after)

    def _on_ranks(self, check: Check) -> None:
        before, after = self._options.ranks
        if self._straight.report.virtual_ranks:
            self._resume(check, ranks=after)
        else:
            cause = causes.rank_count(before, after)
            check.detail = "no virtual ranks"
            check.first_difference = Difference(
                self._save_at, list(range(after or 1)), "batch", [], "the ranks' shares", *cause
            )
