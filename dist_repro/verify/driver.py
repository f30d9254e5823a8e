"""Runs a command straight, again, and killed and resumed, and says what held."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Callable, NamedTuple

from dist_repro.diff import causes, runs
from dist_repro.diff.causes import Cause
from dist_repro.diff.report import Difference
from dist_repro.process import overrides
from dist_repro.trace.segments import histories
from dist_repro.verify import findings, launches, products, saves, stops
from dist_repro.verify.comparison import Comparison
from dist_repro.verify.inside import entry
from dist_repro.verify.launches import Launcher, Outcome, Undecided
from dist_repro.verify.plan import Plan
from dist_repro.verify.products import Products
from dist_repro.verify.stops import Job, Resume, Stop

EXACT, NOT_EXACT, UNDECIDED, NOT_RUN = "exact", "not exact", "could not tell", "not run"

#: Stand-ins for two random values of PYTHONHASHSEED, so that a failure can be repeated with one of them.
_HASH_SEEDS = ("20151", "20152")
DIR = "{dir}"
#: Replicas, rerun and resume. Any further check resumes with other numbers of workers or processes.
_BASIC_CHECKS = 3
#: How often other files are taken for the checkpoints.
_GUESSES = 3

_WEIGHTS = Cause(
    "weights",
    "The resumed run has weights that the unbroken run never had. Save all of the model's state_dict() in full "
    "precision, and load it on every rank.",
)


def _wiping(folder: Path) -> Cause:
    return Cause(
        "wiped directory",
        f"The script deletes {folder} as it starts, and its checkpoints with it, so it can never resume. Do that only "
        "when it is asked to start afresh.",
    )


def _names(paths: Iterable[str]) -> str:
    names = sorted({os.path.basename(path) for path in paths})
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more files" if len(names) > 5 else "")


class _NotResumed(Undecided):
    """The script did not go on from the files that it had written by its first kill."""

    def __init__(self, reason: object, step: int) -> None:
        super().__init__(str(reason))
        self.step = step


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
class Finding:
    """Something that repeats exactly, but is wrong."""

    cause: str
    explanation: str


@dataclass
class Result:
    checks: list[Check]
    #: Why it could not tell.
    reason: str | None = None
    forgotten: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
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

    def as_json(self) -> dict[str, object]:
        first = self.first_difference
        return {"verdict": self.verdict, "first_difference": first and asdict(first), **asdict(self)}


class Driver:
    def __init__(self, options: Options, launcher: Launcher) -> None:
        self._options, self._launcher, self._isolation = options, launcher, launcher.isolation
        self._scratch = scratch = Path(launcher.isolation.view.scratch)
        launches.with_ranks(options.command, options.ranks.before)  # refuses a command that cannot be started
        self._free_hashing = os.environ.get("PYTHONHASHSEED", "") in ("", "random")
        # A script that calls init() without a seed would draw another one in each launch.
        self._variables = {"DIST_REPRO_SEED": os.environ.get("DIST_REPRO_SEED", "0")}
        self._steps = options.steps or max(stops.STEPS, (options.kill_at or 0) + 10)
        self._folder = scratch / "dir" if DIR in " ".join([*options.command, *options.resume_with]) else None
        self._kept, self._numbers, self._warm_up = scratch / "kept", itertools.count(1), 0
        ranks, workers = options.ranks, options.workers
        #: Otherwise a script with checkpoints of its own is resumed on trial, and need not be able to.
        self._must_resume = bool(self._folder or options.resume_with or options.kill_at)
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
                if check not in result.checks:
                    break
                check.verdict = NOT_EXACT if check.first_difference else EXACT
                if check.first_difference:
                    break
            result.notes += dict.fromkeys(self._comparison.notes)
        except Undecided as reason:
            check.verdict, result.reason = UNDECIDED, str(reason)
        finally:
            shutil.rmtree(self._kept, ignore_errors=True)
        if result.verdict == EXACT and self._straight.report.waiting:
            result.not_covered.append(f"what the script does after step {self._steps - 1} (--steps goes further)")
        if result.verdict == EXACT and result.forgotten:
            result.notes.append(
                f"Training changes what is not in `state`: {', '.join(result.forgotten)}. That made no difference in "
                "these steps, but a resume loses it."
            )
        return result

    def _plan(self, name: str, stop: Stop | None = None) -> Plan:
        """Return the plan of a launch that has the folder `name`, and goes on to `stop` or else to the end."""
        plan = Plan(
            str(self._scratch / name),
            self._steps,
            workers=self._options.workers.before,
            hash_seed=_HASH_SEEDS[0] if self._free_hashing else None,
            folder=str(self._folder) if self._folder else None,
            warm_up=self._warm_up,
        )
        if stop is None:
            return plan
        if stop.by_sigterm:
            return plan._replace(terminate_at=stop.step)
        return plan._replace(stop_at=stop.step, save_at=stop.save_at)

    def _launch(self, title: str, plan: Plan, *, resume: bool = False, ranks: int | None = None) -> Outcome:
        """Run the command once. Unless it resumes, it starts from empty folders and the user's original files."""
        options = self._options
        if not resume:
            self._isolation.renew()
            for stale in filter(None, (plan.scratch, plan.folder)):
                shutil.rmtree(stale, ignore_errors=True)
                os.mkdir(stale)
        given = [*options.command, *options.resume_with] if resume else options.command
        words = [word.replace(DIR, plan.folder or DIR) for word in given]
        command = launches.with_ranks(words, ranks or options.ranks.before)
        (kept := self._kept / str(next(self._numbers))).mkdir(parents=True)
        return self._launcher.launch(title, command, plan._replace(kept=str(kept)), self._variables)

    def _find_saves(self, straight: Outcome, after: int = 0) -> None:
        """Decide which of a script's files are its checkpoints."""
        files = {path: file for path, file in straight.files.items() if path.startswith(str(self._folder or ""))}
        self._checkpoints = saves.likely_checkpoints(files, straight.report.steps_done, after)
        if straight.report.watched:
            counts = list(self._checkpoints.values())
        else:
            counts = [report.own_saves for report in straight.reports]
        straight.report.own_saves = sorted({count for some in counts for count in some})

    def _launch_straight(self, title: str) -> Outcome:
        straight = self._launch(title, self._plan("straight"))
        self._find_saves(straight)
        return straight

    def _run_straight(self) -> None:
        """Run the command unbroken, which gives the record for all checks and decides which of them can be made."""
        result, options = self._result, self._options
        straight = self._launch_straight("The straight run")
        if straight.report.warm_up:
            self._warm_up = straight.report.warm_up
            straight = self._launch_straight("The straight run, without its warm-up")
        report = straight.report
        if report.waiting and report.steps_done >= self._steps and options.steps is None and options.kill_at is None:
            wanted = stops.steps_wanted(report, needs_checkpoint=report.own_checkpoints and self._must_resume)
            if wanted > self._steps:
                self._steps = wanted
                straight = self._launch_straight("The straight run, for longer")
        self._straight, self._comparison, result.forgotten = straight, Comparison(straight), straight.forgotten
        if straight.error:
            result.notes.append(f"An error in dist_repro itself stopped its search for unsaved state: {straight.error}")
        if report.watched:
            result.findings = [Finding(*cause) for cause in findings.of(straight)]
        self._refuse_idle_options()
        if not report.own_checkpoints:
            stops.choose(straight.report, options.kill_at)  # refuses a run that is too short, before any further launch

    def _refuse_idle_options(self) -> None:
        report, has_workers = self._straight.report, self._options.workers.before is not None
        resumes_otherwise = len(self._checks) > _BASIC_CHECKS
        if report.watched and (resumes_otherwise or has_workers):
            raise Undecided("--workers and --ranks N:M need a script with a dist_repro.Run. Leave them out.")
        if has_workers and not report.has_workers:
            raise Undecided(
                "--workers sets the number of workers of a dist_repro.torch.DataLoader, and `state` holds none. Leave "
                "it out."
            )
        if resumes_otherwise and report.own_checkpoints and not self._folder:
            raise Undecided(
                f"--workers N:M and --ranks N:M resume from a copy of the checkpoints. Put {DIR} into the command, "
                "where it names their folder."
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
        elif drift := runs.first_drift(histories(self._straight.home)):
            step, name, ranks = drift
            where = f"the weights of state[{name!r}], between ranks"
            check.first_difference = Difference(step, ranks, "state", [name], where, *causes.drift(ranks))

    def _rerun(self, check: Check) -> None:
        hash_seed = _HASH_SEEDS[1] if self._free_hashing else None
        self._comparison.again = self._launch("The second run", self._plan("again")._replace(hash_seed=hash_seed))
        self._compare(check, self._comparison.again)
        found = check.first_difference
        if found and self._free_hashing and found.cause != "seed":
            probe = Check("", "")
            self._compare(probe, self._launch("A run with the first one's PYTHONHASHSEED", self._plan("probe")))
            if probe.first_difference is None:
                found.cause, found.explanation = causes.HASH_SEED
        self._result.covered.append(f"two runs of {self._straight.report.steps_done} steps")

    def _resume(self, check: Check) -> None:
        """Resume from the likeliest checkpoints. If the script does not go on from those, try files that come later."""
        straight, reason = self._straight.report, None
        must_resume = self._must_resume or not straight.own_checkpoints
        for _ in range(_GUESSES if straight.watched and not self._options.kill_at else 1):
            if not any(count < straight.steps_done for count in straight.own_saves) and (reason or not must_resume):
                break
            try:
                check.detail = ""
                return self._resume_jobs(check, stops.choose(straight, self._options.kill_at))
            except _NotResumed as error:
                reason = reason or error
                self._find_saves(self._straight, after=error.step)
        if reason and must_resume:
            raise reason
        self._result.checks.remove(check)
        if reason:
            self._result.notes.append(str(reason))
        self._result.not_covered.append(
            f"The resume was not checked, as the script {'did not go on from its files' if reason else 'did not save'}"
            f". Put {DIR} into the command where it names the folder for checkpoints, and pass any --resume-with."
        )

    def _resume_jobs(self, check: Check, jobs: list[Job]) -> None:
        straight, result, again = self._straight.report, self._result, self._comparison.again
        assert again is not None
        files = products.Files(products.of(self._straight), products.of(again), set(self._checkpoints))
        made, lost = list[Resume](), dict[str, None]()
        for job in jobs:
            last, saved = self._stop_and_resume(check, job, made, files.early)
            if not check.first_difference:
                signalled = range(made[-1].stop.step, made[-1].start + 1) if made[-1].stop.by_sigterm else range(0)
                found = files.difference(saved, signalled)
                if found:
                    found.explanation += self._comparison.variables(last, found)
                check.first_difference = found
            if check.first_difference:
                break
            if straight.watched and straight.waiting:
                lost.update({f"`{one.name}`": None for one in self._comparison.still_lost(last)})
        result.covered += stops.covered(straight, made)
        if check.first_difference:
            return
        result.not_covered += stops.not_covered(straight, made)
        if files.compared:
            result.covered.append(f"the values in {_names(files.compared)}")
        if left_out := files.not_compared - files.compared - files.logs:
            result.not_covered.append(f"the values in {_names(left_out)}")
        if files.logs:
            result.notes.append(f"{_names(files.logs)} differs after a resume, and is taken for a log.")
        if lost:
            self._run_on(check, jobs[0][0], list(lost))

    def _run_on(self, check: Check, stop: Stop, lost: list[str]) -> None:
        """See whether variables that a resume loses matter later. A correct script may count a launch's steps."""
        if self._options.steps is None and self._steps < stops.MAX_STEPS:
            self._steps = stops.MAX_STEPS
            self._straight = self._launch_straight(f"The straight run, for longer, since {lost[0]} is not restored")
            self._comparison.straight = self._straight
            made = list[Resume]()
            self._stop_and_resume(check, [stop], made, {})
            self._result.covered += stops.covered(self._straight.report, made)
        if self._straight.report.waiting and not check.first_difference:
            self._result.notes.append(
                f"A resume does not restore {', '.join(lost[:8])}. That made no difference in {self._steps} steps."
            )

    def _stop_and_resume(self, check: Check, job: Job, made: list[Resume], early: Products) -> tuple[Outcome, Products]:
        """Stop one job at each point in turn, resume it, and compare each launch as far as it gets.

        Returns the last launch, and the job's newest files. `early` gets the first that it has of each series.
        """
        last = self._launch("The run to be killed", self._plan("killed", job[0]))
        if not last.report.waiting and not last.report.terminated:
            raise Undecided(
                f"The run to be killed ended before the kill point, step {job[0].step}. Make sure that the command "
                "takes the same number of steps each time, or pass a lower --kill-at."
            )
        files = products.of(last)
        early.update({**files, **early})
        saved: int | None = None
        for stop, following in zip(job, [*job[1:], None]):
            if last.report.saved is not None:
                saved = last.report.saved
            if stop.main and len(self._checks) > _BASIC_CHECKS:
                self._keep_for_later_checks(stop, saved)
            try:
                last = self._go_on(check, stop, saved, last, self._plan("killed", following))
            except Undecided as reason:
                raise reason if made else _NotResumed(reason, stop.step) from None
            made.append(Resume(stop, last.report.start or 0, last.report.steps_done, is_second=stop is not job[0]))
            if check.first_difference:
                break
            products.supersede(files, products.of(last), spared=early)
            steps_left = self._has_steps_left(last, following)
            stopped_by_us = steps_left and (last.report.waiting or last.report.terminated)
            self._compare(check, last, resumed=True, whole=not stopped_by_us)
            if last.report.watched and not check.first_difference:
                check.first_difference = self._comparison.lost_average(last)
            if check.first_difference or not steps_left:
                break
        return last, files

    def _has_steps_left(self, launch: Outcome, stop: Stop | None) -> bool:
        """Whether a launch that was to stop at `stop` has left steps for another resume."""
        report, total = launch.report, self._straight.report.steps_done
        if stop is None:
            return False
        if stop.by_sigterm:
            return report.terminated and (report.saved or report.steps_done) < total
        return report.steps_done < total

    def _keep_for_later_checks(self, stop: Stop, saved: int | None) -> None:
        """Copy the killed job's files, so that other numbers of workers and processes can resume from them."""
        self._main = stop, saved, shutil.copytree(self._scratch / "killed", self._scratch / "main")
        if self._folder:
            shutil.copytree(self._folder, self._scratch / "main dir", symlinks=True)

    def _go_on(
        self, check: Check, stop: Stop, saved: int | None, last: Outcome, plan: Plan, ranks: int | None = None
    ) -> Outcome:
        """Start the job again, and see that it goes on from its checkpoint."""
        watched, killed_at = last.report.watched, last.report.steps_done
        if watched:  # each launch has a trace of its own, whose first step the weights decide
            scratch = self._scratch / f"resumed at {stop.step}"
            shutil.rmtree(scratch, ignore_errors=True)
            plan = plan._replace(scratch=str(scratch), straight=str(self._straight.path), killed_at=killed_at)
        resumed = self._launch("The resumed run", plan, resume=True, ranks=ranks)
        start, how = resumed.report.start, "stopped by SIGTERM" if stop.by_sigterm else "killed"
        detail = f"{how} at step {stop.step}, resumed at {max(0, start or 0)}"
        check.detail = f"{check.detail}; {detail}" if check.detail else detail
        if wiped := self._wiped(resumed):
            every = list(range(resumed.report.world_size))
            check.first_difference = Difference(stop.step, every, "state", [], "the checkpoint", *_wiping(wiped))
        elif lost := [rank for rank, report in enumerate(resumed.reports) if report.start == -1]:
            check.first_difference = Difference(stop.step, lost, "state", ["weights"], "the weights", *_WEIGHTS)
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

    def _wiped(self, resumed: Outcome) -> Path | None:
        """The checkpoints' folder, if the script has removed it as it started."""
        homes = [self._isolation.logical(path) for path in resumed.noted(overrides.RUNS)]
        if resumed.report.own_checkpoints:
            homes = [] if resumed.report.start or not self._folder else [self._folder.resolve()]
        removed = map(self._isolation.logical, resumed.noted(entry.REMOVED))
        inner = [home / "checkpoints" for home in homes]
        return next((one for one in removed if any(one == path or one in path.parents for path in inner)), None)

    def _resume_otherwise(self, check: Check, workers: int | None, ranks: int | None) -> None:
        """Resume once more from the main stop, with another number of workers or processes."""
        stop, saved, killed = self._main
        shutil.copytree(killed, self._scratch / check.name)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            shutil.copytree(self._scratch / "main dir", self._folder, symlinks=True)
        plan = self._plan(check.name)._replace(workers=workers)
        resumed = self._go_on(check, stop, saved, self._straight, plan, ranks)
        if not check.first_difference:
            self._compare(check, resumed, resumed=True)

    def _on_workers(self, check: Check) -> None:
        self._resume_otherwise(check, self._options.workers.after, self._options.ranks.before)

    def _on_ranks(self, check: Check) -> None:
        before, after = self._options.ranks
        if self._straight.report.virtual_ranks:
            self._resume_otherwise(check, self._options.workers.before, after)
        else:
            cause = causes.rank_count(before, after)
            check.detail = "no virtual ranks"
            check.first_difference = Difference(
                self._main[1] or 0, list(range(after or 1)), "batch", [], "the ranks' shares", *cause
            )
