"""Repeats some steps of a real run in a scratch copy, and compares them with their record."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import fsspec

from dist_repro.checkpoint import finding
from dist_repro.checkpoint.reading import open_checkpoint
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.diff import checkpoints, runs
from dist_repro.diff.report import Difference, Report
from dist_repro.errors import ReproError, name_ranks
from dist_repro.state.registry import path
from dist_repro.storage.folders import Folder
from dist_repro.storage.local import LocalFolder
from dist_repro.trace.segments import History, histories
from dist_repro.verify.launches import Launcher, Undecided, with_ranks
from dist_repro.verify.plan import Plan
from dist_repro.verify.results import EXACT, NOT_EXACT, UNDECIDED, Check, Result

#: The kind of record that holds only the weights.
_WEIGHTS = "after weights"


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


def _plan(history: History, steps: range, scratch: Path) -> Plan:
    """Go on to the run's next record of its state, or else of its weights, since only that shows the steps' results."""
    weights = None
    for done, kind, _ in runs.states(history, steps[-1]):
        if done >= steps.stop and kind != _WEIGHTS:
            return Plan(str(scratch), done if kind == "after" else done + 1, save_at=done)
        if done >= steps.stop:
            weights = weights or done
    return Plan(str(scratch), weights or steps.stop + 1)


def _judge_results(result: Result, home: Folder, copy: Folder, rank: int, steps: range) -> None:
    """Give the verdict on traces that agree. It is "exact" only if both show the state that the steps led to."""
    check, again = result.checks[0], History(copy, rank)
    entries = {name for _, _, names in runs.states(again, steps[-1]) for name in names}
    shared = [one for one in runs.shared_states(History(home, rank), again, steps[-1]) if one[0] >= steps.stop]
    unseen = entries.difference(*(names for _, _, names in shared))
    has_state = any(kind != _WEIGHTS for _, kind, _ in shared)
    left_out = ", ".join(map(path, sorted(unseen)))
    if not shared or (has_state and unseen):
        check.verdict = UNDECIDED
        result.reason = (
            f"All that the trace holds of these steps agrees, but it has no record of {left_out or 'the state'} from "
            f"step {steps[-1]} on that the replay reached, so their results were not compared. Choose --steps that "
            "end before one of the run's saves, and give the command the run's arguments."
        )
        return
    done = min(done for done, kind, _ in shared if kind != _WEIGHTS or not has_state)
    check.verdict = EXACT
    result.covered.append(f"the {'state' if has_state else 'weights'} after {done} steps")
    if unseen:
        result.not_covered.append(f"{left_out}, since the trace has only the weights there")
    _judge_variables(result, home, copy, done)


def _judge_variables(result: Result, home: Folder, copy: Folder, done: int) -> None:
    """Only checkpoints hold what is outside `state`. A number that differs there may be a timing."""
    pair = [open_checkpoint(str(one.location), done) for one in (home, copy) if done in store_in(one).steps()]
    if len(pair) < 2 or not checkpoints.hold_alike(*pair):
        result.not_covered.append(f"what is outside `state`, for want of two like checkpoints of step {done}")
        return
    differing, check = checkpoints.differing_beyond_state(*pair), result.checks[0]
    if arrays := [name for name, sort in differing.items() if sort == "array"]:
        advice = "It differs in the checkpoints, and the trace does not follow it. Put it in `state` to find the step."
        check.verdict = NOT_EXACT
        check.first_difference = Difference(done - 1, [0], "state", arrays, arrays[0], "earlier step", advice)
    elif packed := [name for name, sort in differing.items() if sort == "packed"]:
        check.verdict = UNDECIDED
        result.reason = (
            f"The state agrees, but after {done} steps {packed[0]} differs. Put it in `state` to find the step, or "
            "name it in Run(..., exempt=...) if it holds timings."
        )
    elif differing:
        result.not_covered.append(
            f"what differs outside `state`, and may be a timing or a path: {checkpoints.listed(differing)}"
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
    plan = _plan(history, steps, launch)
    outcome = launcher.launch(f"The replay from step {start}", with_ranks(command, ranks), plan, variables)
    if outcome.report.watched or outcome.report.start != start:
        raise Undecided(f"The command did not go on from step {start}. It must make a Run, and call run.resume().")
    report = runs.compare_traces(home, outcome.home)
    _blame_device(report)
    done = outcome.report.steps_done
    detail = f"replayed steps {start} to {done - 1}, on {name_ranks(report.ranks)}"
    check = Check("replay", f"Steps {steps.start} to {steps[-1]}", NOT_EXACT, detail, report.first_difference)
    result = Result([check], notes=report.notes)
    if check.first_difference is None:
        if done < steps.stop:
            raise Undecided(f"The command ended after {done} steps. Give it the run's arguments.")
        _judge_results(result, home, outcome.home, report.ranks[0], steps)
    elif check.first_difference.step >= steps.stop:
        result.notes.append(
            f"The replay went on past step {steps[-1]}, since the trace does not hold that step's result. What "
            "differs may have arisen in any step since the state was last recorded."
        )
    return result
