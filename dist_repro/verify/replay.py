"""Repeats some steps of a real run in a scratch copy, and compares them with their record."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import fsspec

from dist_repro.checkpoint import finding
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.diff import runs
from dist_repro.diff.report import Report
from dist_repro.errors import ReproError, name_ranks
from dist_repro.storage.folders import Folder
from dist_repro.storage.local import LocalFolder
from dist_repro.trace.segments import histories
from dist_repro.verify.driver import EXACT, NOT_EXACT, Check, Result
from dist_repro.verify.launches import Launcher, Undecided, with_ranks
from dist_repro.verify.plan import Plan


def _copy_checkpoint(home: Folder, before: int, copy: Folder) -> int:
    """Copy the newest checkpoint at or before a step, and return its step. 0 if there is none."""
    store = store_in(home)
    wanted = finding.Wanted(store, to_train=True)
    saved = next((one for one in reversed(store.listing()) if one.step <= before and wanted.fits(one)), None)
    if saved is None:
        return 0
    files, source = fsspec.core.url_to_fs(str(store.folder(saved).location))
    target = Path(store_in(copy).folder(saved).location)
    target.mkdir(parents=True)
    for name in store.folder(saved).names():
        files.get_file(f"{source}/{name}", str(target / name))
    return saved.step


def _blame_device(report: Report) -> None:
    first = report.first_difference
    computed = first is not None and first.what in ("gradients", "module", "logged")
    if first and computed and len(first.ranks) < len(report.ranks) and not report.environment:
        first.cause = "device"
        first.explanation = (
            f"The batch and the generators agree, and only {name_ranks(first.ranks)} computed something else. If a "
            "second replay gives the same values as this one, the device that the run used there may be faulty."
        )


def replay(home: Folder, steps: range, command: Sequence[str], ranks: int | None, launcher: Launcher) -> Result:
    history = next(iter(histories(home).values()), None)
    if history is None or history.about(0).get("watched"):
        raise ReproError(f"{home.location} holds no trace of a Run. Pass the directory of one that has taken steps.")
    if next(history.steps(steps[-1]), (None,))[0] != steps[-1] or next(history.steps(steps[0]))[0] != steps[0]:
        raise ReproError(
            f"The trace in {home.location} lacks some of these steps. Choose other --steps: `dist-repro inspect` "
            "shows how many it holds."
        )
    about, launch = history.about(steps[0]), Path(launcher.isolation.view.scratch, "replay")
    start = _copy_checkpoint(home, steps[0], LocalFolder(launch / "0"))
    hashing = about["environment"].get("PYTHONHASHSEED")
    variables = {"DIST_REPRO_SEED": str(about["seed"]), **({"PYTHONHASHSEED": str(hashing)} if hashing else {})}
    title = f"The replay from step {start}"
    outcome = launcher.launch(title, with_ranks(command, ranks), Plan(str(launch), steps.stop), variables)
    if outcome.report.watched or outcome.report.start != start:
        raise Undecided(f"The command did not go on from step {start}. It must make a Run, and call run.resume().")
    report = runs.compare_traces(home, outcome.home)
    if not report.first_difference and outcome.report.steps_done < steps.stop:
        raise Undecided(f"The command ended after {outcome.report.steps_done} steps. Give it the run's arguments.")
    _blame_device(report)
    first = report.first_difference
    detail = f"from step {start}, on {name_ranks(report.ranks)}"
    check = Check("replay", f"Steps {steps.start} to {steps[-1]}", NOT_EXACT if first else EXACT, detail, first)
    return Result([check], notes=report.notes)
