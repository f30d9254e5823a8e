"""Runs a command straight, again, and killed and resumed, and says what held."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, NamedTuple

from dist_repro.diff import causes, runs
from dist_repro.diff.report import Difference
from dist_repro.process import overrides
from dist_repro.verify import commands, findings, launches, stops
from dist_repro.verify.comparison import Comparison
from dist_repro.verify.inside import files
from dist_repro.verify.isolation import Isolation
from dist_repro.verify.launches import Outcome, Undecided
from dist_repro.verify.plan import Plan
from dist_repro.verify.stops import Stop

EXACT, NOT_EXACT, UNDECIDED, NOT_RUN = "exact", "not exact", "could not tell", "not run"

#: Stand-ins for two random values of PYTHONHASHSEED, so that a failure can be repeated with one of them.
_HASH_SEEDS = ("20151", "20152")
DIR = "{dir}"
#: Replicas, rerun and resume. Any further check resumes with other numbers of workers or processes.
_BASIC_CHECKS = 3

#: Shows progress. It is called with each launch's title and total of steps, and returns a callback for the steps done.
Announce = Callable[[str, int], Callable[[int], None]]


class Counts(NamedTuple):
    """Numbers of ranks or workers, before and after the kill. None leaves the command's own."""

    before: int | None = None
    after: int | None = None


class Options(NamedTuple):
    command: Sequence[str]
    ranks: Counts
    workers: Counts
    #: None lets the straight run decide.
    steps: int | None
    kill_at: int | None
    timeout: float
    #: Arguments that are added to the command after a kill.
    resume_with: Sequence[str] = ()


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
    #: What repeats exactly but is wrong, each with `cause` and `explanation`.
    findings: list[dict[str, str]] = field(default_factory=list)
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)

    @property
    def first_difference(self) -> Difference | None:
        return next((check.first_difference for check in self.checks if check.first_difference), None)

    @property
    def verdict(self) -> str:
        if self.first_difference:
            return NOT_EXACT
        return EXACT if all(check.verdict == EXACT for check in self.checks) else UNDECIDED


class Driver:
    def __init__(self, options: Options, isolation: Isolation, announce: Announce) -> None:
        self._options, self._isolation, self._announce = options, isolation, announce
        self._scratch = scratch = Path(isolation.view.scratch)
        commands.with_ranks(options.command, options.ranks.before)
        self._free_hashing = os.environ.get("PYTHONHASHSEED", "") in ("", "random")
        # A script that calls init() without a seed would draw another one in each launch.
        self._variables = {"DIST_REPRO_SEED": os.environ.get("DIST_REPRO_SEED", "0")}
        self._steps = options.steps or max(stops.STEPS, (options.kill_at or 0) + 10)
        self._folder = scratch / "dir" if any(DIR in word for word in options.command) else None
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
        self._result = Result([check for check, _ in self._checks])

    def run(self) -> Result:
        """Make the checks in order. It stops at the first that does not hold, since the later ones build on it."""
        result = self._result
        check = result.checks[0]
        try:
            self._run_straight()
            for check, perform in self._checks:
                perform(check)
                check.verdict = NOT_EXACT if check.first_difference else EXACT
                if check.first_difference:
                    break
            result.notes += dict.fromkeys(self._comparison.notes)
        except Undecided as reason:
            check.verdict, result.reason = UNDECIDED, str(reason)
        if result.verdict == EXACT and result.forgotten:
            result.notes.append(
                f"Training changes what is not in `state`: {', '.join(result.forgotten)}. That made no difference in "
                "these steps, but a resume loses it."
            )
        return result

    def _launch(self, title: str, name: str, *, resume: bool = False, ranks: int | None = None, **plan: Any) -> Outcome:
        """Run the command once. Unless it resumes, it starts from empty folders and the user's original files."""
        options, folder = self._options, str(self._folder) if self._folder else None
        if not resume:
            self._isolation.renew()
            for stale in filter(None, (self._scratch / name, self._folder)):
                shutil.rmtree(stale, ignore_errors=True)
                stale.mkdir()
        hash_seed = _HASH_SEEDS[0] if self._free_hashing else None
        usual = Plan(str(self._scratch / name), self._steps, None, options.workers.before, hash_seed, folder=folder)
        given = [*options.command, *options.resume_with] if resume else options.command
        words = [word.replace(DIR, folder or DIR) for word in given]
        command, chosen = commands.with_ranks(words, ranks or options.ranks.before), usual._replace(**plan)
        on_step = self._announce(title, chosen.stop_at)
        return launches.launch(title, command, chosen, self._isolation, self._variables, options.timeout, on_step)

    def _run_straight(self) -> None:
        """Run the command unbroken, which gives the record for all checks and decides which of them can be made."""
        result, options = self._result, self._options
        straight = self._launch("The straight run", "straight")
        report = straight.report
        if report.waiting and report.steps_done >= self._steps and options.steps is None and options.kill_at is None:
            wanted = stops.steps_wanted(report, needs_checkpoint=report.own_checkpoints and self._folder is not None)
            if wanted > self._steps:
                self._steps = wanted
                straight = self._launch("The straight run, for longer", "straight")
        self._straight, self._comparison, result.forgotten = straight, Comparison(straight), straight.forgotten
        if straight.error:
            result.notes.append(f"An error in dist_repro itself stopped its search for unsaved state: {straight.error}")
        if not report.own_checkpoints:
            self._stops = stops.choose(straight.report, options.kill_at)
            return
        if report.watched:
            result.findings = [{"cause": name, "explanation": text} for name, text in findings.of(straight)]
            if len(self._checks) > _BASIC_CHECKS or options.workers.before is not None:
                raise Undecided("--workers and --ranks N:M need a script with a dist_repro.Run. Leave them out.")
        if self._folder is None:
            del self._checks[2:], result.checks[2:]
            result.not_covered.append(
                f"The resume was not checked. Put {DIR} into the command, where it names the folder for checkpoints."
            )

    def _compare(self, check: Check, other: Outcome, *, resumed: bool = False, whole: bool = True) -> None:
        report = self._comparison.of(other, resumed=resumed)
        check.detail = check.detail or f"{report.steps} steps on {len(report.ranks)} rank(s)"
        check.first_difference = report.first_difference
        if whole and not check.first_difference:
            check.first_difference = self._comparison.check_length(other, report)

    def _replicas(self, check: Check) -> None:
        report = self._straight.report
        check.detail = f"{report.world_size} process(es)"
        if report.watched:
            check.first_difference = findings.drift(self._straight)
        elif drift := runs.first_drift(runs.histories(self._straight.home)):
            step, name, ranks = drift
            where = f"the weights of state[{name!r}], between ranks"
            check.first_difference = Difference(step, ranks, "state", [name], where, *causes.drift(ranks))

    def _rerun(self, check: Check) -> None:
        hash_seed = _HASH_SEEDS[1] if self._free_hashing else None
        self._comparison.again = self._launch("The second run", "again", hash_seed=hash_seed)
        self._compare(check, self._comparison.again)
        found = check.first_difference
        if found and self._free_hashing and found.cause != "seed":
            probe = Check("", "")
            self._compare(probe, self._launch("A run with the first one's PYTHONHASHSEED", "probe"))
            if probe.first_difference is None:
                found.cause, found.explanation = causes.HASH_SEED
        self._result.covered.append(f"two runs of {self._straight.report.steps_done} steps")

    def _plan_of(self, stop: Stop | None) -> dict[str, Any]:
        """The fields of a `Plan` that make a launch stop there."""
        if stop is None:
            return {}
        if stop.what == stops.SIGTERM:
            return {"terminate_at": stop.step}
        return {"stop_at": stop.step, "save_at": stop.save_at}

    def _resume(self, check: Check) -> None:
        """Stop one job at each point in turn, resume it, and compare each launch as far as it gets."""
        straight = self._straight.report
        due = stops.choose(straight, self._options.kill_at) if straight.own_checkpoints else list(self._stops)
        last = self._launch("The run to be killed", "killed", **self._plan_of(due[0]))
        if not last.report.waiting:
            raise Undecided(
                f"The run to be killed ended before the kill point, step {due[0].step}. Make sure that the command "
                "takes the same number of steps each time, or pass a lower --kill-at."
            )

        made: list[Stop] = []
        saved: int | None = None
        for stop, following in zip(due, [*due[1:], None]):
            if last.report.saved is not None:
                saved = last.report.saved
            if stop.main and len(self._checks) > _BASIC_CHECKS:
                self._keep_for_later_checks(stop, saved)
            made.append(stop)
            last = self._go_on(check, stop, saved, last, "killed", self._plan_of(following))
            if check.first_difference:
                break
            steps_left = self._has_steps_left(last, following)
            stopped_by_us = steps_left and (last.report.waiting or last.report.terminated)
            self._compare(check, last, resumed=True, whole=not stopped_by_us)
            if check.first_difference or not steps_left:
                break

        self._result.covered += [f"a resume from a save {stop.what} (stopped at step {stop.step})" for stop in made]
        if not check.first_difference:
            self._result.not_covered += stops.not_covered(straight, made)

    def _has_steps_left(self, launch: Outcome, stop: Stop | None) -> bool:
        """Whether a launch that was to stop at `stop` has left steps for another resume."""
        report, total = launch.report, self._straight.report.steps_done
        if stop is None:
            return False
        if stop.what == stops.SIGTERM:
            return report.terminated and (report.saved or report.steps_done) < total
        return report.steps_done < total

    def _keep_for_later_checks(self, stop: Stop, saved: int | None) -> None:
        """Copy the killed job's files, so that other numbers of workers and processes can resume from them."""
        self._main = stop, saved, shutil.copytree(self._scratch / "killed", self._scratch / "main")
        if self._folder:
            shutil.copytree(self._folder, self._scratch / "main dir", symlinks=True)

    def _go_on(self, check: Check, stop: Stop, saved: int | None, last: Outcome, name: str, plan: Any) -> Outcome:
        """Start the job again, and see that it goes on from its checkpoint."""
        watched, killed_at = last.report.watched, last.report.steps_done
        if watched:  # each launch has a trace of its own, whose first step the weights decide
            name = f"resumed at {stop.step}"
            plan = {**plan, "straight": str(self._straight.path), "killed_at": killed_at}
        resumed = self._launch("The resumed run", name, resume=True, **plan)
        start, how = resumed.report.start, "stopped by SIGTERM" if stop.what == stops.SIGTERM else "killed"
        detail = f"{how} at step {stop.step}, resumed at {max(0, start or 0)}"
        check.detail = f"{check.detail}; {detail}" if check.detail else detail
        ranks = list(range(resumed.report.world_size))
        if wiped := self._wiped(resumed):
            check.first_difference = Difference(stop.step, ranks, "state", [], "the checkpoint", *causes.wiped(wiped))
        elif lost := [rank for rank, report in enumerate(resumed.reports) if report.start == -1]:
            check.first_difference = Difference(stop.step, lost, "state", ["weights"], "the weights", *causes.WEIGHTS)
        elif last.report.own_checkpoints and not start:
            raise Undecided(
                "After the kill the script began again at step 0. Pass the arguments that make it resume, as in "
                f"--resume-with='--resume {DIR}/last.pt'."
            )
        elif not last.report.own_checkpoints and start != saved:
            raise Undecided(
                f"The resumed run began at step {start}, and not from its newest checkpoint. Call run.resume() "
                "without arguments before training."
            )
        return resumed

    def _paths_in(self, record: Path) -> list[Path]:
        lines = record.read_text().splitlines() if record.exists() else []
        return [self._isolation.logical(json.loads(line)) for line in lines]

    def _wiped(self, resumed: Outcome) -> Path | None:
        """The checkpoints' folder, if the script has removed it as it started."""
        launch = resumed.path.parent
        homes = self._paths_in(launch / overrides.RUNS)
        if resumed.report.own_checkpoints:
            homes = [] if resumed.report.start or not self._folder else [self._folder.resolve()]
        removed = self._paths_in(launch / files.REMOVED)
        inner = [home / "checkpoints" for home in homes]
        return next((one for one in removed if any(one == path or one in path.parents for path in inner)), None)

    def _resume_otherwise(self, check: Check, **changes: Any) -> None:
        """Resume once more from the main stop, with another number of workers or processes."""
        stop, saved, killed = self._main
        shutil.copytree(killed, self._scratch / check.name)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            shutil.copytree(self._scratch / "main dir", self._folder, symlinks=True)
        resumed = self._go_on(check, stop, saved, self._straight, check.name, changes)
        if not check.first_difference:
            self._compare(check, resumed, resumed=True)

    def _on_workers(self, check: Check) -> None:
        if not self._straight.report.has_workers:
            raise Undecided(
                "--workers sets the number of workers of a dist_repro.torch.DataLoader, and `state` holds none. Leave "
                "it out."
            )
        self._resume_otherwise(check, workers=self._options.workers.after)

    def _on_ranks(self, check: Check) -> None:
        before, after = self._options.ranks
        if self._straight.report.virtual_ranks:
            self._resume_otherwise(check, ranks=after)
        else:
            cause = causes.rank_count(before, after)
            check.detail = "no virtual ranks"
            check.first_difference = Difference(
                self._main[1] or 0, list(range(after or 1)), "batch", [], "the ranks' shares", *cause
            )
