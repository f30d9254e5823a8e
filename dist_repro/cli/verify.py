"""`dist-repro verify`."""

import re
import shutil
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Callable, Optional

import typer

from dist_repro.cli import output
from dist_repro.errors import ReproError
from dist_repro.verify import driver
from dist_repro.verify.driver import Counts, Driver, Options, Result

_STEPS = 40
_MAX_COUNT = 1024
_STYLES = {driver.EXACT: "green", driver.NOT_EXACT: "red", driver.UNDECIDED: "yellow", driver.NOT_RUN: "dim"}
_STATUS = {driver.EXACT: output.GOOD, driver.NOT_EXACT: output.BAD, driver.UNDECIDED: output.UNUSABLE}


def _counts(option: str, text: Optional[str], minimum: int) -> Counts:
    if text is None:
        return Counts()
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?::\s*([0-9]{1,9})\s*)?", text)
    counts = [int(match[1]), int(match[2] or match[1])] if match else [-1]
    if not all(minimum <= count <= _MAX_COUNT for count in counts):
        raise ReproError(f"{option} {text!r} is not valid. Pass N or N:M, each from {minimum} to {_MAX_COUNT}.")
    return Counts(*counts)


def _try(options: Options, scratch: Path) -> Result:
    if sys.platform == "win32":
        raise ReproError("`verify` kills and resumes a job with signals that Windows lacks. Run it under WSL.")
    with output.progress() as shown:
        task = shown.add_task("")

        def announce(title: str, steps: int) -> Callable[[int], None]:
            shown.reset(task, description=title, total=steps)
            if shown.disable:
                output.say(f"{title} ...", stderr=True)
            return lambda done: shown.update(task, completed=done)

        return Driver(options, scratch, announce).run()


def _show(result: Result) -> None:
    rows = [(c.title, output.text(c.verdict, _STYLES[c.verdict]), c.detail) for c in result.checks]
    output.table(["Check", "Result", ""], rows)
    if result.first_difference:
        output.say()
        output.difference(result.first_difference)
        if result.forgotten:
            output.say(f"\nNot in `state`: {', '.join(result.forgotten)}")
    for note in result.notes:
        output.say(f"\nNote: {note}", "yellow")
    summary = f"{result.verdict.capitalize()}{f': {result.reason}' if result.reason else '.'}"
    output.say(f"\n{summary}", f"bold {_STYLES[result.verdict]}")


def verify(
    command: Annotated[list[str], typer.Argument(help="What you would run to train, after `--`.")],
    ranks: Annotated[
        Optional[str],
        typer.Option(metavar="N[:M]", help="Start `python train.py` under torchrun on N processes, and resume on M."),
    ] = None,
    workers: Annotated[
        Optional[str], typer.Option(metavar="N[:M]", help="Give the loaders N workers, and M after the kill.")
    ] = None,
    kill_at: Annotated[
        Optional[int], typer.Option(metavar="STEP", min=1, help="Kill the job as this step begins.")
    ] = None,
    steps: Annotated[
        Optional[int],
        typer.Option(metavar="N", min=2, help=f"Stop after N steps. Default: {_STEPS}, or past the kill."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, help="Give up after so long without a step.")
    ] = 900,
    scratch: Annotated[
        Optional[Path],
        typer.Option(metavar="DIR", help="Work in a new folder in here, and keep it. All hosts must see it."),
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Run a training command straight, again, and killed with SIGKILL and resumed, and compare the bits.

    The script must use dist_repro.Run, and needs no change. Its run directory is replaced by a scratch one.
    Exit status: 0 exact, 1 not exact, 2 could not tell.

    Example: `dist-repro verify --ranks 3 --workers 2:0 -- python train.py`
    """
    with output.refusals(as_json, driver.UNDECIDED):
        steps = steps or max(_STEPS, (kill_at or 0) + 10)
        if kill_at is not None and kill_at >= steps:
            raise ReproError(f"--kill-at {kill_at} is not before --steps {steps}. Leave a step to compare after it.")
        options = Options(
            command, _counts("--ranks", ranks, 1), _counts("--workers", workers, 0), steps, kill_at, timeout
        )
        if scratch is not None:
            scratch.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="dist-repro-verify-", dir=scratch)).absolute()
        try:
            result = _try(options, folder)
        finally:
            if scratch is None:
                shutil.rmtree(folder, ignore_errors=True)
    if scratch is not None:
        result.notes.append(f"The runs and their output are in {folder}.")
    if as_json:
        first = result.first_difference
        output.print_json({"verdict": result.verdict, "first_difference": first and asdict(first), **asdict(result)})
    else:
        _show(result)
    raise typer.Exit(_STATUS[result.verdict])
