"""Runs a command straight, again, and killed and resumed, and says what held."""

from __future__ import annotations

from dist_repro.diff import causes, runs
from dist_repro.diff.report import Difference
from dist_repro.trace.segments import histories
from dist_repro.verify import findings, stops
from dist_repro.verify.command import DIR, HASH_SEEDS, Command, Options
from dist_repro.verify.comparison import Comparison
from dist_repro.verify.launches import Launcher, Undecided
from dist_repro.verify.results import EXACT, NOT_EXACT, UNDECIDED, Check, Finding, Result
from dist_repro.verify.resumes import Resumes


class Driver:
    def __init__(self, options: Options, launcher: Launcher) -> None:
        self._command = Command(options, launcher)
        ranks, workers = options.ranks, options.workers
        checks = [
            Check("replicas", "Replicas stay equal"),
            Check("rerun", "Run again"),
            Check("resume", "Killed and resumed"),
        ]
        if workers.after != workers.before:
            checks.append(Check("workers", f"Resumed with {workers.after} loader workers"))
        if ranks.after != ranks.before:
            checks.append(Check("ranks", f"Resumed on {ranks.after} processes"))
        self._result = Result(checks)

    def run(self) -> Result:
        """Make the checks in order. It stops at the first that does not hold, since the later ones build on it."""
        result = self._result
        check = result.checks[0]
        try:
            self._run_straight()
            resumes = Resumes(self._command, self._comparison, result)
            ways = {"replicas": self._replicas, "rerun": self._rerun, "resume": resumes.resume}
            ways.update(workers=resumes.on_workers, ranks=resumes.on_ranks)
            for check in list(result.checks):
                ways[check.name](check)
                check.verdict = NOT_EXACT if check.first_difference else EXACT
                if check.first_difference:
                    break
            result.notes += dict.fromkeys(self._comparison.notes)
        except Undecided as reason:
            check.verdict, result.reason = UNDECIDED, str(reason)
        finally:
            self._command.remove_copies()
        if result.verdict == EXACT and self._command.is_cut_short(self._comparison.straight):
            result.not_covered.append(
                f"what the script does after step {self._command.steps - 1} (--steps goes further)"
            )
        if result.verdict == EXACT and result.forgotten:
            result.notes.append(
                f"Training changes what is not in `state`: {', '.join(result.forgotten)}. That made no difference in "
                "these steps, but a resume loses it."
            )
        return result

    def _run_straight(self) -> None:
        """Run the command unbroken, which gives the record for all checks and decides which of them can be made."""
        result, options = self._result, self._command.options
        straight = self._command.launch_straight("The straight run")
        if straight.report.warm_up:
            self._command.warm_up = straight.report.warm_up
            straight = self._command.launch_straight("The straight run, without its warm-up")
        report = straight.report
        if self._command.is_cut_short(straight) and options.steps is None and options.kill_at is None:
            wanted = stops.steps_wanted(report, needs_checkpoint=report.own_checkpoints and self._command.must_resume)
            if wanted > self._command.steps:
                self._command.steps = wanted
                straight = self._command.launch_straight("The straight run, for longer")
        self._comparison, result.forgotten = Comparison(straight), straight.forgotten
        if straight.error:
            result.notes.append(f"An error in dist_repro itself stopped its search for unsaved state: {straight.error}")
        if report.watched:
            result.findings = [Finding(*cause) for cause in findings.of(straight)]
        self._refuse_idle_options()
        if not report.own_checkpoints:
            stops.choose(straight.report, options.kill_at)  # refuses a run that is too short, before any further launch

    def _refuse_idle_options(self) -> None:
        report, has_workers = self._comparison.straight.report, self._command.options.workers.before is not None
        resumes_otherwise = self._command.options.resumes_otherwise
        if report.watched and (resumes_otherwise or has_workers):
            raise Undecided("--workers and --ranks N:M need a script with a dist_repro.Run. Leave them out.")
        if has_workers and not report.has_workers:
            raise Undecided(
                "--workers sets the number of workers of a dist_repro.torch.DataLoader, and `state` holds none. Leave "
                "it out."
            )
        if resumes_otherwise and report.own_checkpoints and not self._command.folder:
            raise Undecided(
                f"--workers N:M and --ranks N:M resume from a copy of the checkpoints. Put {DIR} into the command, "
                "where it names their folder."
            )

    def _replicas(self, check: Check) -> None:
        report = self._comparison.straight.report
        check.detail = f"{report.world_size} process(es)"
        if report.watched:
            check.first_difference = findings.drift(self._comparison.straight)
        elif drift := runs.first_drift(histories(self._comparison.straight.home)):
            step, name, ranks = drift
            where = f"the weights of state[{name!r}], between ranks"
            check.first_difference = Difference(step, ranks, "state", [name], where, *causes.drift(ranks))

    def _rerun(self, check: Check) -> None:
        hash_seed = HASH_SEEDS[1] if self._command.free_hashing else None
        self._comparison.again = self._command.launch(
            "The second run", self._command.plan("again")._replace(hash_seed=hash_seed)
        )
        self._comparison.judge(check, self._comparison.again)
        found = check.first_difference
        if found and self._command.free_hashing and found.cause != "seed":
            probe = Check("", "")
            self._comparison.judge(
                probe, self._command.launch("A run with the first one's PYTHONHASHSEED", self._command.plan("probe"))
            )
            if probe.first_difference is None:
                found.cause, found.explanation = causes.HASH_SEED
        self._result.covered.append(f"two runs of {self._comparison.straight.report.steps_done} steps")
