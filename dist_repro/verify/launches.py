"""One launch of the user's command, followed through its ranks' reports."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from dist_repro.errors import ReproError
from dist_repro.storage.local import LocalFolder
from dist_repro.verify import processes
from dist_repro.verify.inside import entry
from dist_repro.verify.isolation import Isolation
from dist_repro.verify.plan import Plan
from dist_repro.verify.reports import ERRORS, Report, read_reports

_TAIL = 15


class Undecided(ReproError):
    """The command did something from which nothing can be concluded."""


@dataclass
class Outcome:
    home: LocalFolder
    reports: list[Report]
    #: The last line of an error in our own diagnostics.
    error: str | None = None

    @property
    def report(self) -> Report:
        return self.reports[0]

    @property
    def path(self) -> Path:
        return Path(self.home.location)

    @property
    def forgotten(self) -> list[str]:
        return list(dict.fromkeys(name for report in self.reports for name in report.forgotten))


def _excerpt(log: Path) -> str:
    """The first traceback's end, which a launcher's own report would push out of sight, or else the last lines."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 20)))
        lines = [re.sub(r"^\[rank\d+\]: ", "", line) for line in file.read().decode(errors="replace").splitlines()]
    start = next((index for index, line in enumerate(lines) if line.startswith("Traceback (most")), len(lines))
    raised = (index for index in range(start, len(lines)) if re.match(r"[\w.]+(Error|Exception|Exit)\b", lines[index]))
    shown = lines[: next(raised, len(lines)) + 1][-_TAIL:]
    return "".join(f"\n    {line:.1000}" for line in shown) or " (it printed nothing)"


def launch(
    title: str,
    command: Sequence[str],
    plan: Plan,
    isolation: Isolation,
    variables: Mapping[str, str],
    timeout: float,
    on_step: Callable[[int], None],
) -> Outcome:
    """Run until the command ends, or until all ranks wait to be killed."""
    scratch = Path(plan.scratch)
    scratch.mkdir(exist_ok=True)
    for stale in [*scratch.glob("*/report-*.json"), *scratch.glob("*.jsonl"), *scratch.glob(ERRORS)]:
        stale.unlink()
    log = scratch / "output.log"
    variables = {**variables, **isolation.variables(), **entry.variables()}
    variables.update(plan._replace(view=isolation.view).as_variables())
    with processes.launched(command, variables, log, tag=isolation.view.scratch, **isolation.popen_options()) as job:
        seen, since = None, time.monotonic()
        while True:
            status = job.status()
            runs = {home: reports for home in sorted(scratch.glob("*/")) if (reports := read_reports(home))}
            waiting = any(sum(r.waiting for r in reports) == reports[0].world_size for reports in runs.values())
            if status is not None or waiting:
                break
            done = [report.steps_done for reports in runs.values() for report in reports]
            if done != seen:
                seen, since = done, time.monotonic()
                on_step(max(done, default=0))
            if time.monotonic() - since > timeout:
                raise Undecided(
                    f"{title} took no step for {timeout:g} s. If it is only slow, raise --timeout. On several "
                    f"hosts, --scratch must name a directory that they share. Its output:{_excerpt(log)}"
                )
            time.sleep(0.05)
    error = (scratch / ERRORS).read_text().strip().splitlines()[-1] if (scratch / ERRORS).exists() else None
    every = [report for reports in runs.values() for report in reports]
    if error and all(report.watched for report in every):
        raise Undecided(f"dist_repro failed while it watched the script, which is not at fault: {error}")
    if status and not waiting and not any(report.terminated for report in every):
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
