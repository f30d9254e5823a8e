"""`dist-repro replay`."""

import functools
import re
from typing import Annotated, Optional

import typer

from dist_repro.cli import output, verify
from dist_repro.errors import ReproError
from dist_repro.storage.paths import folder_at
from dist_repro.verify import driver
from dist_repro.verify import replay as replays
from dist_repro.verify.isolation import Method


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
    command: verify.Command,
    steps: Annotated[str, typer.Option(metavar="A:B", help="Replay from step A up to, but not including, B.")],
    ranks: Annotated[
        Optional[int],
        typer.Option(metavar="N", min=1, help="Start a plain `python train.py` under torchrun on N processes."),
    ] = None,
    timeout: verify.Timeout = 900,
    scratch: verify.Scratch = None,
    method: verify.IsolationMethod = Method.AUTO,
    as_json: output.AsJson = False,
) -> None:
    """Run some steps of a real run again, and compare them with its trace.

    Your command resumes from a scratch copy of the last checkpoint before those steps. The script must use a
    dist_repro.Run. With virtual ranks, one process is enough.

    Example: `dist-repro replay runs/a --steps 100:110 -- python train.py runs/a`

    Exit status: 0 exact, 1 not exact, 2 could not tell.
    """
    with output.refusals(as_json, driver.UNDECIDED):
        repeat = functools.partial(replays.replay, folder_at(run), _span(steps), command, ranks=ranks, timeout=timeout)
        result = verify.in_scratch(
            scratch, command, method, lambda view, announce: repeat(isolation=view, announce=announce)
        )
    verify.conclude(result, as_json)
