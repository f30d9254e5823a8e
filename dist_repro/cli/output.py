"""Prints reports for a terminal, a pipe or a program. What users have named is never read as markup."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from dist_repro.diff.report import Difference
from dist_repro.errors import ReproError, name_ranks

GOOD, BAD, UNUSABLE = 0, 1, 2

AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets whole lines
    return console


def text(value: object, style: str = "") -> Text:
    """Control characters are spelt out, so that a name cannot steer the terminal."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value)), style)


def say(line: object = "", style: str = "", *, stderr: bool = False) -> None:
    _console(stderr=stderr).print(text(line, style))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(
        box=box.SIMPLE_HEAD if any(headings) else None, show_header=any(headings), pad_edge=False, show_edge=False
    )
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    console = _console()
    with console.capture() as captured:
        console.print(grid)
    sys.stdout.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def difference(found: Difference) -> None:
    rows = [
        ("First difference", f"step {found.step}, on {name_ranks(found.ranks)}"),
        ("What differs", found.description),
        ("Likely cause", f"{found.cause}. {found.explanation}"),
    ]
    table(["", ""], [(text(label, "bold"), value) for label, value in rows])


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


@contextmanager
def progress() -> Iterator[Progress]:
    """On the error stream, and only on a terminal."""
    console = _console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, disable=not console.is_terminal
    ) as shown:
        yield shown


@contextmanager
def refusals(as_json: bool, verdict: str = "unusable") -> Iterator[None]:
    """Bad input ends the command with its reason, and with no traceback."""
    try:
        yield
    except (OSError, ReproError) as error:
        if as_json:
            print_json({"verdict": verdict, "reason": str(error), "first_difference": None})
        say(f"{verdict.capitalize()}: {error}", "red", stderr=True)
        raise typer.Exit(UNUSABLE) from None
