"""The user's command with its options, and the plan of each of its launches."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dist_repro.verify import launches, saves, stops
from dist_repro.verify.launches import Launcher, Outcome
from dist_repro.verify.plan import Plan
from dist_repro.verify.stops import Stop

#: Stand-ins for two random values of PYTHONHASHSEED, so that a failure can be repeated with one of them.
HASH_SEEDS = ("20151", "20152")
DIR = "{dir}"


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

    @property
    def resumes_otherwise(self) -> bool:
        return self.ranks.after != self.ranks.before or self.workers.after != self.workers.before


class Command:
    def __init__(self, options: Options, launcher: Launcher) -> None:
        launches.with_ranks(options.command, options.ranks.before)  # refuses a command that cannot be started
        self.options, self._launcher, self.isolation = options, launcher, launcher.isolation
        self.scratch = Path(launcher.isolation.view.scratch)
        self.free_hashing = os.environ.get("PYTHONHASHSEED", "") in ("", "random")
        # A script that calls init() without a seed would draw another one in each launch.
        self._variables = {"DIST_REPRO_SEED": os.environ.get("DIST_REPRO_SEED", "0")}
        self.steps = options.steps or max(stops.STEPS, (options.kill_at or 0) + 10)
        self.folder = self.scratch / "dir" if DIR in " ".join([*options.command, *options.resume_with]) else None
        #: Otherwise a script with checkpoints of its own is resumed on trial, and need not be able to.
        self.must_resume = bool(self.folder or options.resume_with or options.kill_at)
        self.warm_up = 0
        self._kept, self._numbers = self.scratch / "kept", itertools.count(1)

    def plan(self, name: str, stop: Stop | None = None) -> Plan:
        """Return the plan of a launch that has the folder `name`, and goes on to `stop` or else to the end."""
        plan = Plan(
            str(self.scratch / name),
            self.steps,
            workers=self.options.workers.before,
            hash_seed=HASH_SEEDS[0] if self.free_hashing else None,
            folder=str(self.folder) if self.folder else None,
            warm_up=self.warm_up,
        )
        if stop is None:
            return plan
        if stop.by_sigterm:
            return plan._replace(terminate_at=stop.step)
        return plan._replace(stop_at=stop.step, save_at=stop.save_at)

    def launch(self, title: str, plan: Plan, *, resume: bool = False, ranks: int | None = None) -> Outcome:
        """Run the command once. Unless it resumes, it starts from empty folders and the user's original files."""
        options = self.options
        if not resume:
            self.isolation.renew()
            for stale in filter(None, (plan.scratch, plan.folder)):
                shutil.rmtree(stale, ignore_errors=True)
                os.mkdir(stale)
        given = [*options.command, *options.resume_with] if resume else options.command
        words = [word.replace(DIR, plan.folder or DIR) for word in given]
        command = launches.with_ranks(words, ranks or options.ranks.before)
        (kept := self._kept / str(next(self._numbers))).mkdir(parents=True)
        return self._launcher.launch(title, command, plan._replace(kept=str(kept)), self._variables)

    def launch_straight(self, title: str) -> Outcome:
        straight = self.launch(title, self.plan("straight"))
        self.find_saves(straight)
        return straight

    def checkpoints(self, straight: Outcome, after: int = 0) -> dict[str, list[int]]:
        files = {path: file for path, file in straight.files.items() if path.startswith(str(self.folder or ""))}
        return saves.likely_checkpoints(files, straight.report.steps_done, after)

    def find_saves(self, straight: Outcome, after: int = 0) -> None:
        """Put into the report of rank 0 when any rank has saved. See `saves.likely_checkpoints` for `after`."""
        if straight.report.watched:
            counts = list(self.checkpoints(straight, after).values())
        else:
            counts = [report.own_saves for report in straight.reports]
        straight.report.own_saves = sorted({count for some in counts for count in some})

    def is_cut_short(self, outcome: Outcome) -> bool:
        return outcome.report.waiting and outcome.report.steps_done >= self.steps

    def remove_copies(self) -> None:
        shutil.rmtree(self._kept, ignore_errors=True)
