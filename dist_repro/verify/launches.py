"""One launch of the user's command, followed through its ranks' reports."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Callable

from dist_repro.errors import ReproError
from dist_repro.storage.local import LocalFolder
from dist_repro.verify import processes, saves
from dist_repro.verify.inside import entry
from dist_repro.verify.isolation import Isolation
from dist_repro.verify.plan import Plan
from dist_repro.verify.reports import ERRORS, Report, read_reports

_LOG = "output.log"
_TAIL = 15
_LAUNCHING_MODULES = re.compile(r"torch\.distributed\.(run|launch)|accelerate\..*|deepspeed.*|horovod\.runner.*")

#: Shows progress. It is called with each launch's title and total of steps, and returns a callback for the steps done.
Announce = Callable[[str, int], Callable[[int], None]]


class Undecided(ReproError):
    """The command did something from which nothing can be concluded."""


@dataclass
class Outcome:
    home: LocalFolder
    reports: list[Report]
    #: The last line of an error in our own diagnostics.
    error: str | None = None
    #: The folder with copies of the files that it has saved.
    kept: str = ""

    @property
    def report(self) -> Report:
        return self.reports[0]

    @property
    def path(self) -> Path:
        return Path(self.home.location)

    @property
    def forgotten(self) -> list[str]:
        return list(dict.fromkeys(name for report in self.reports for name in report.forgotten))

    @property
    def files(self) -> dict[str, saves.File]:
        return saves.merged([one.written for one in self.reports], [one.noticed for one in self.reports])

    def noted(self, name: str) -> list[Any]:
        """Return the lines of JSON that the launch's processes have added to a file in its folder."""
        path = self.path.parent / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _is_plain_python(command: Sequence[str]) -> bool:
    if not re.fullmatch(r"python[0-9.]*t?(\.exe)?", os.path.basename(command[0])):
        return False
    return not any(flag == "-m" and _LAUNCHING_MODULES.fullmatch(name) for flag, name in zip(command, command[1:]))


def with_ranks(command: Sequence[str], ranks: int | None) -> list[str]:
    """Turn a user's command into one that starts a given number of ranks."""
    command = list(command)
    if command[0].endswith(".py") and shutil.which(command[0]) is None:
        command.insert(0, sys.executable)
    if shutil.which(command[0]) is None:
        raise ReproError(f"There is no program {command[0]!r}. Pass a command such as `-- python train.py`.")
    if ranks is None:
        return command
    inner = command
    if os.path.basename(command[0]) == "dist-repro" and command[1:2] == ["run"]:
        inner = command[3:] if command[2:3] == ["--"] else command[2:]
    if not inner or not _is_plain_python(inner):
        raise ReproError(
            "--ranks starts a plain `python train.py` under torchrun. Leave it out for a command with a launcher of "
            "its own, which runs as given."
        )
    # After `--`, torchrun does not take the script's options for abbreviations of its own.
    options = ["--standalone", f"--nproc-per-node={ranks}", "--monitor-interval=0.1", "--no-python", "--"]
    return [*command[: -len(inner)], inner[0], "-m", "torch.distributed.run", *options, *inner]


def _excerpt(log: Path) -> str:
    """The first traceback's end, which a launcher's own report would push out of sight, or else the last lines."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 20)))
        lines = [re.sub(r"^\[rank\d+\]: ", "", line) for line in file.read().decode(errors="replace").splitlines()]
    start = next((index for index, line in enumerate(lines) if line.startswith("Traceback (most")), len(lines))
    raised = (index for index in range(start, len(lines)) if re.match(r"[\w.]+(Error|Exception|Exit)\b", lines[index]))
    shown = lines[: next(raised, len(lines)) + 1][-_TAIL:]
    return "".join(f"\n    {line:.1000}" for line in shown) or " (it printed nothing)"


@dataclass
class Launcher:
    isolation: Isolation
    #: Seconds for which a launch may finish no step.
    timeout: float
    announce: Announce

    def launch(self, title: str, command: Sequence[str], plan: Plan, variables: Mapping[str, str]) -> Outcome:
        """Run until the command ends, or until all ranks wait to be killed."""
        on_step, isolation, scratch = self.announce(title, plan.stop_at), self.isolation, Path(plan.scratch)
        scratch.mkdir(exist_ok=True)
        for stale in [*scratch.glob("*/report-*.json"), *scratch.glob("*.jsonl"), *scratch.glob(ERRORS)]:
            stale.unlink()
        log = scratch / _LOG
        variables = {**variables, **isolation.variables(), **entry.variables()}
        variables.update(plan._replace(view=isolation.view).as_variables())
        with processes.launched(command, variables, log, isolation.view.scratch, isolation.popen_options()) as poll:
            seen, since = None, time.monotonic()
            while True:
                status = poll()
                runs = {home: reports for home in sorted(scratch.glob("*/")) if (reports := read_reports(home))}
                waiting = any(sum(r.waiting for r in reports) == reports[0].world_size for reports in runs.values())
                if status is not None or waiting:
                    break
                done = [report.steps_done for reports in runs.values() for report in reports]
                if done != seen:
                    seen, since = done, time.monotonic()
                    on_step(max(done, default=0))
                if time.monotonic() - since > self.timeout:
                    raise Undecided(
                        f"{title} took no step for {self.timeout:g} s. If it is only slow, raise --timeout. On several "
                        f"hosts, --scratch must name a directory that they share. Its output:{_excerpt(log)}"
                    )
                time.sleep(0.05)
        return replace(_outcome(title, scratch, runs, None if waiting else status), kept=plan.kept or "")


def _outcome(title: str, scratch: Path, runs: Mapping[Path, list[Report]], status: int | None) -> Outcome:
    """Return the one run that a launch has trained. `status` is None if its ranks waited to be killed."""
    log = scratch / _LOG
    error = (scratch / ERRORS).read_text().strip().splitlines()[-1] if (scratch / ERRORS).exists() else None
    every = [report for reports in runs.values() for report in reports]
    if error and all(report.watched for report in every):
        raise Undecided(f"dist_repro failed while it watched the script, which is not at fault: {error}")
    if status and not any(report.terminated for report in every):
        raise Undecided(f"{title} crashed with status {status}:{_excerpt(log)}")
    if not runs:
        raise Undecided(
            f"{title} never made a dist_repro.Run, stepped a torch optimizer or called Keras's fit(), so there is "
            "nothing to compare. Its Python must have dist_repro installed, and must keep PYTHONPATH. Its output:"
            + _excerpt(log)
        )
    if not all(report.watched for report in every):
        runs = {home: reports for home, reports in runs.items() if not reports[0].watched}
    stepped = [Outcome(LocalFolder(home), one, error) for home, one in runs.items() if one[0].start is not None]
    if not stepped:
        raise Undecided(f"{title} made a Run, but took no step. Put each update inside `with run.step():`.")
    if len(stepped) > 1:
        raise Undecided(
            f"{title} trained {len(stepped)} Runs. Verify one at a time, or stop in the first with --steps."
        )
    if len(stepped[0].reports) != stepped[0].report.world_size:
        raise Undecided(
            f"Not all ranks of {title.lower()} reported. Name a directory that all hosts share with --scratch."
        )
    return stepped[0]
