"""`dist-repro verify` and `dist-repro replay`, which share their options and their report."""

import functools
import itertools
import re
import shlex
import time
from pathlib import Path
from typing import Annotated, Callable, NoReturn, Optional

import typer

from dist_repro.cli import output
from dist_repro.errors import ReproError
from dist_repro.storage.paths import folder_at
from dist_repro.verify import replay as replays
from dist_repro.verify import results, stops
from dist_repro.verify.command import Counts, Options
from dist_repro.verify.driver import Driver
from dist_repro.verify.isolation import Method, isolated
from dist_repro.verify.launches import Launcher
from dist_repro.verify.results import Result

_MAX_COUNT = 1024
#: Seconds between two lines of progress, where there is no terminal.
_PAUSE = 10
_STYLES = {results.EXACT: "green", results.NOT_EXACT: "red", results.UNDECIDED: "yellow", results.NOT_RUN: "dim"}
_STATUS = {results.EXACT: output.GOOD, results.NOT_EXACT: output.BAD, results.UNDECIDED: output.UNUSABLE}


def _counts(option: str, text: Optional[str], minimum: int) -> Counts:
    if text is None:
        return Counts()
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?::\s*([0-9]{1,9})\s*)?", text)
    found = [int(match[1]), int(match[2] or match[1])] if match else [-1]
    if not all(minimum <= count <= _MAX_COUNT for count in found):
        raise ReproError(f"{option} {text!r} is not valid. Pass N or N:M, each from {minimum} to {_MAX_COUNT}.")
    return Counts(*found)


Command = Annotated[list[str], typer.Argument(help="Your training command. Put `--` before it.")]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", min=1, help="Give up if no step finishes for this long.")]
Scratch = Annotated[
    Optional[Path],
    typer.Option(
        metavar="DIR", help="Keep the runs and their output under DIR. On several hosts, name a shared folder."
    ),
]
IsolationMethod = Annotated[
    Method,
    typer.Option(
        "--isolation",
        help="How the script is kept away from your files: by an overlay of the file system, or by a copy of the "
        "working directory. `auto` takes the overlay where the host allows it.",
    ),
]


def _lines(title: str, steps: int) -> Callable[[int], None]:
    """Show a launch's progress in a way that suits a log."""
    output.say(f"{title} ...", stderr=True)
    last = time.monotonic()

    def advance(done: int) -> None:
        nonlocal last
        if done and time.monotonic() - last >= _PAUSE:
            last = time.monotonic()
            output.say(f"  {done} of at most {steps} steps", stderr=True)

    return advance


def _check(
    command: list[str], method: Method, scratch: Optional[Path], timeout: float, work: Callable[[Launcher], Result]
) -> Result:
    """Hand `work` a launcher that keeps the command from the user's files, and shows its progress."""
    with isolated(command, method, scratch) as isolation:
        output.say(isolation.notice, stderr=True)
        with output.progress() as shown:
            task, numbers = shown.add_task(""), itertools.count(1)

            def announce(title: str, steps: int) -> Callable[[int], None]:
                title = f"{title} (launch {next(numbers)})"
                shown.reset(task, description=title, total=steps)
                return _lines(title, steps) if shown.disable else lambda done: shown.update(task, completed=done)

            result = work(Launcher(isolation, timeout, announce))
    if scratch is not None:
        result.notes.append(f"The runs and their output are in {isolation.view.scratch}.")
    return result


def _show(result: Result) -> None:
    rows = [(c.title, output.text(c.verdict, _STYLES[c.verdict]), c.detail) for c in result.checks]
    output.table(["Check", "Result", ""], rows)
    if result.first_difference:
        output.say()
        output.difference(result.first_difference)
        if result.forgotten:
            output.say(f"\nNot in `state`: {', '.join(result.forgotten)}")
    for label, items in (("Covered", result.covered), ("Not covered", result.not_covered)):
        if items and result.verdict == results.EXACT:
            output.say(f"\n{label}:" + "".join(f"\n  {item}" for item in items))
    for finding in result.findings:
        output.say(f"\nWarning: {finding.explanation}", "bold yellow")
    for note in result.notes:
        output.say(f"\nNote: {note}", "yellow")
    summary = f"{result.verdict.capitalize()}{f': {result.reason}' if result.reason else '.'}"
    if result.verdict == results.EXACT and result.checks[-1].name == "rerun":
        summary = "Exact when it is run again. No resume was checked."
    output.say(f"\n{summary}", f"bold {_STYLES[result.verdict]}")


def _conclude(result: Result, as_json: bool) -> NoReturn:
    if as_json:
        output.print_json(result.as_json())
    else:
        _show(result)
    raise typer.Exit(_STATUS[result.verdict])


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ReproError(f"--resume-with {text!r} is not valid ({error}). Quote it as for a shell.") from None


def verify(
    command: Command,
    ranks: Annotated[
        Optional[str],
        typer.Option(
            metavar="N[:M]",
            help="Start a plain `python train.py` under torchrun on N processes, and also resume it on M. "
            "Leave it out if the command has its own launcher.",
        ),
    ] = None,
    workers: Annotated[
        Optional[str],
        typer.Option(metavar="N[:M]", help="Give dist_repro's loaders N workers, and also resume with M."),
    ] = None,
    kill_at: Annotated[
        Optional[int], typer.Option(metavar="STEP", min=1, help="Kill the job only once, as this step begins.")
    ] = None,
    steps: Annotated[
        Optional[int],
        typer.Option(
            metavar="N",
            min=2,
            help=f"Stop each run after N steps. Default: {stops.STEPS}, or up to {stops.MAX_STEPS} to get past epochs' "
            "ends and checkpoints.",
        ),
    ] = None,
    resume_with: Annotated[
        str, typer.Option(metavar="ARGS", help="Arguments that make the script resume. They may contain {dir}.")
    ] = "",
    timeout: Timeout = 900,
    scratch: Scratch = None,
    method: IsolationMethod = Method.AUTO,
    as_json: output.AsJson = False,
) -> None:
    """Check that a training script repeats and resumes exactly.

    It runs your command twice, then kills and resumes it, and compares every step. The script needs no change, and
    need not use dist_repro. If it writes its own checkpoints, put {dir} in place of their folder.

    Example: `dist-repro verify --resume-with=--resume -- torchrun --nproc-per-node 3 train.py --out {dir}`

    The script runs on a private view of your files, and what it writes there is discarded. Before the first launch,
    a note says which writes that does not cover on this host. The script sees DIST_REPRO_VERIFY=1, so it can turn its
    experiment trackers off.

    Exit status: 0 exact, 1 not exact, 2 could not tell.
    """
    with output.refusals(as_json, results.UNDECIDED):
        if kill_at is not None and steps is not None and kill_at >= steps:
            raise ReproError(f"--kill-at {kill_at} is not before --steps {steps}. Lower it, or raise --steps.")
        sizes = _counts("--ranks", ranks, 1), _counts("--workers", workers, 0)
        options = Options(command, *sizes, steps, kill_at, _words(resume_with))
        result = _check(command, method, scratch, timeout, lambda launcher: Driver(options, launcher).run())
    _conclude(result, as_json)


def _span(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?::\s*([0-9]{1,18})\s*)?", text)
    span = range(int(match[1]), int(match[2] or int(match[1]) + 1)) if match else range(0)
    if not span:
        raise ReproError(
            f"--steps {text!r} is not valid. Pass the first step and the one after the last, as in 100:110."
        )
    return span


def replay(
    run: Annotated[str, typer.Argument(help="The run's directory. It is only read.")],
    command: Command,
    steps: Annotated[str, typer.Option(metavar="A:B", help="Replay from step A up to, but not including, B.")],
    ranks: Annotated[
        Optional[int],
        typer.Option(metavar="N", min=1, help="Start a plain `python train.py` under torchrun on N processes."),
    ] = None,
    timeout: Timeout = 900,
    scratch: Scratch = None,
    method: IsolationMethod = Method.AUTO,
    as_json: output.AsJson = False,
) -> None:
    """Run some steps of a real run again, and compare them with its trace.

    Your command resumes from a scratch copy of the last checkpoint before those steps. The script must use a
    dist_repro.Run. With virtual ranks, one process is enough.

    Example: `dist-repro replay runs/a --steps 100:110 -- python train.py runs/a`

    Exit status: 0 exact, 1 not exact, 2 could not tell.
    """
    with output.refusals(as_json, results.UNDECIDED):
        repeat = functools.partial(replays.replay, folder_at(run), _span(steps), command, ranks)
        result = _check(command, method, scratch, timeout, repeat)
    _conclude(result, as_json)
