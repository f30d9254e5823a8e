"""Stops a job and resumes it, and judges each resume."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from dist_repro.diff import causes
from dist_repro.diff.causes import Cause
from dist_repro.diff.report import Difference
from dist_repro.process import overrides
from dist_repro.verify import products, stops
from dist_repro.verify.command import DIR, Command
from dist_repro.verify.comparison import Comparison
from dist_repro.verify.inside import entry
from dist_repro.verify.launches import Outcome, Undecided
from dist_repro.verify.plan import Plan
from dist_repro.verify.products import Products
from dist_repro.verify.results import Check, Result
from dist_repro.verify.stops import Job, Resume, Stop

#: How often other files are taken for the checkpoints.
_GUESSES = 3

_WEIGHTS = Cause(
    "weights",
    "The resumed run does not have the weights that it had saved. Save all of the model's state_dict() in full "
    "precision, and load it on every rank.",
)
_UNDER_A_TRAINER = (
    " The trainer writes these checkpoints, so let its integration do that: call dist_repro.init(0), and add "
    "dist_repro.integrations.lightning.ReproCallback() to Lightning's callbacks, or wrap Hugging Face's Trainer class "
    "in dist_repro.integrations.transformers.reproducible."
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


class Resumes:
    def __init__(self, command: Command, comparison: Comparison, result: Result) -> None:
        self._command, self._comparison, self._result = command, comparison, result

    def resume(self, check: Check) -> None:
        """Resume from the likeliest checkpoints. If the script does not go on from those, try files that come later."""
        straight, reason = self._comparison.straight.report, None
        must_resume = self._command.must_resume or not straight.own_checkpoints
        for _ in range(_GUESSES if straight.watched and not self._command.options.kill_at else 1):
            if not any(count < straight.steps_done for count in straight.own_saves) and (reason or not must_resume):
                break
            try:
                check.detail = ""
                return self._resume_jobs(check, stops.choose(straight, self._command.options.kill_at))
            except _NotResumed as error:
                reason = reason or error
                self._command.find_saves(self._comparison.straight, after=error.step)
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
        straight, result, again = self._comparison.straight.report, self._result, self._comparison.again
        assert again is not None
        files = products.Files(products.of(self._comparison.straight), products.of(again))
        made, lost = list[Resume](), dict[str, None]()
        for job in jobs:
            last, saved = self._stop_and_resume(check, job, made, files.early)
            if not check.first_difference:
                signalled = range(made[-1].stop.step, made[-1].start + 1) if made[-1].stop.by_sigterm else range(0)
                found = files.difference(saved, [resume.start for resume in made], signalled)
                if found:
                    found.explanation += self._comparison.variables(last, found)
                check.first_difference = found
            if check.first_difference:
                break
            if straight.watched and straight.waiting:
                lost.update({f"`{one.name}`": None for one in self._comparison.still_lost(last)})
        result.covered += stops.covered(straight, made)
        if check.first_difference:
            if straight.watched and not straight.in_keras and any(one.by_trainer for one in files.straight.values()):
                check.first_difference.explanation += _UNDER_A_TRAINER
            return
        result.not_covered += stops.not_covered(straight, made)
        result.covered += [f"the {what} in {_names(paths)}" for what, paths in files.compared.items()]
        if left_out := files.not_compared.difference(files.logs, *files.compared.values()):
            result.not_covered.append(f"the values in {_names(left_out)}")
        if files.logs:
            result.notes.append(f"{_names(files.logs)} differs after a resume, and is taken for a log.")
        if lost:
            self._run_on(check, jobs[0][0], list(lost))

    def _run_on(self, check: Check, stop: Stop, lost: list[str]) -> None:
        """See whether variables that a resume loses matter later. A correct script may count a launch's steps."""
        if self._command.options.steps is None and self._command.steps < stops.MAX_STEPS:
            self._command.steps = stops.MAX_STEPS
            self._comparison.straight = self._command.launch_straight(
                f"The straight run, for longer, since {lost[0]} is not restored"
            )
            made = list[Resume]()
            self._stop_and_resume(check, [stop], made, {})
            self._result.covered += stops.covered(self._comparison.straight.report, made)
        if self._comparison.straight.report.waiting and not check.first_difference:
            self._result.notes.append(
                f"A resume does not restore {', '.join(lost[:8])}. "
                f"That made no difference in {self._command.steps} steps."
            )

    def _stop_and_resume(self, check: Check, job: Job, made: list[Resume], early: Products) -> tuple[Outcome, Products]:
        """Stop one job at each point in turn, resume it, and compare each launch as far as it gets.

        Returns the last launch, and the job's newest files. `early` gets the first that it has of each series.
        """
        last = self._command.launch("The run to be killed", self._command.plan("killed", job[0]))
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
            if stop.main and self._command.options.resumes_otherwise:
                self._keep_for_later_checks(stop, saved)
            try:
                last = self._go_on(check, stop, saved, last, self._command.plan("killed", following))
            except Undecided as reason:
                raise reason if made else _NotResumed(reason, stop.step) from None
            made.append(Resume(stop, last.report.start or 0, last.report.steps_done, is_second=stop is not job[0]))
            if check.first_difference:
                break
            products.supersede(files, products.of(last), spared=early)
            steps_left = self._has_steps_left(last, following)
            stopped_by_us = steps_left and (last.report.waiting or last.report.terminated)
            self._comparison.judge(check, last, resumed=True, whole=not stopped_by_us)
            if last.report.watched and not check.first_difference:
                check.first_difference = self._comparison.lost_average(last)
            if check.first_difference or not steps_left:
                break
        return last, files

    def _has_steps_left(self, launch: Outcome, stop: Stop | None) -> bool:
        """Whether a launch that was to stop at `stop` has left steps for another resume."""
        report, total = launch.report, self._comparison.straight.report.steps_done
        if stop is None:
            return False
        if stop.by_sigterm:
            return report.terminated and (report.saved or report.steps_done) < total
        return report.steps_done < total

    def _keep_for_later_checks(self, stop: Stop, saved: int | None) -> None:
        """Copy the killed job's files, so that other numbers of workers and processes can resume from them."""
        self._main = stop, saved, shutil.copytree(self._command.scratch / "killed", self._command.scratch / "main")
        if self._command.folder:
            shutil.copytree(self._command.folder, self._command.scratch / "main dir", symlinks=True)

    def _go_on(
        self, check: Check, stop: Stop, saved: int | None, last: Outcome, plan: Plan, ranks: int | None = None
    ) -> Outcome:
        """Start the job again, and see that it goes on from its checkpoint."""
        watched, killed_at = last.report.watched, last.report.steps_done
        if watched:  # each launch has a trace of its own, whose first step the weights decide
            scratch = self._command.scratch / f"resumed at {stop.step}"
            shutil.rmtree(scratch, ignore_errors=True)
            plan = plan._replace(
                scratch=str(scratch), straight=str(self._comparison.straight.path), killed_at=killed_at
            )
        resumed = self._command.launch("The resumed run", plan, resume=True, ranks=ranks)
        start, how = resumed.report.start, "stopped by SIGTERM" if stop.by_sigterm else "killed"
        detail = f"{how} at step {stop.step}, resumed at {max(0, start or 0)}"
        check.detail = f"{check.detail}; {detail}" if check.detail else detail
        if wiped := self._wiped(resumed):
            every = list(range(resumed.report.world_size))
            check.first_difference = Difference(stop.step, every, "state", [], "the checkpoint", *_wiping(wiped))
        elif lost := self._without_weights(resumed):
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

    def _without_weights(self, resumed: Outcome) -> list[int]:
        """The ranks that went on with weights that the straight run never had, or with its first ones."""
        if resumed.report.watched and resumed.report.start == 0 and not resumed.report.terminated:
            probe = Check("", "")  # a job that begins afresh repeats the straight run
            self._comparison.judge(probe, resumed, resumed=True, whole=not resumed.report.waiting)
            return probe.first_difference.ranks if probe.first_difference else []
        return [rank for rank, report in enumerate(resumed.reports) if report.start == -1]

    def _wiped(self, resumed: Outcome) -> Path | None:
        """The checkpoints' folder, if the script has removed it as it started."""
        homes = [self._command.isolation.logical(path) for path in resumed.noted(overrides.RUNS)]
        if resumed.report.own_checkpoints:
            homes = [] if resumed.report.start or not self._command.folder else [self._command.folder.resolve()]
        removed = map(self._command.isolation.logical, resumed.noted(entry.REMOVED))
        inner = [home / "checkpoints" for home in homes]
        return next((one for one in removed if any(one == path or one in path.parents for path in inner)), None)

    def _resume_otherwise(self, check: Check, workers: int | None, ranks: int | None) -> None:
        """Resume once more from the main stop, with another number of workers or processes."""
        stop, saved, killed = self._main
        shutil.copytree(killed, self._command.scratch / check.name)
        if self._command.folder:
            shutil.rmtree(self._command.folder, ignore_errors=True)
            shutil.copytree(self._command.scratch / "main dir", self._command.folder, symlinks=True)
        plan = self._command.plan(check.name)._replace(workers=workers)
        resumed = self._go_on(check, stop, saved, self._comparison.straight, plan, ranks)
        if not check.first_difference:
            self._comparison.judge(check, resumed, resumed=True)

    def on_workers(self, check: Check) -> None:
        self._resume_otherwise(check, self._command.options.workers.after, self._command.options.ranks.before)

    def on_ranks(self, check: Check) -> None:
        before, after = self._command.options.ranks
        if self._comparison.straight.report.virtual_ranks:
            self._resume_otherwise(check, self._command.options.workers.before, after)
        else:
            cause = causes.rank_count(before, after)
            check.detail = "no virtual ranks"
            check.first_difference = Difference(
                self._main[1] or 0, list(range(after or 1)), "batch", [], "the ranks' shares", *cause
            )
