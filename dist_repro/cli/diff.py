"""`dist-repro diff`."""

import functools
from pathlib import Path
from typing import Annotated, Optional

import typer

from dist_repro.checkpoint import finding
from dist_repro.checkpoint.reading import open_checkpoint
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.cli import output
from dist_repro.diff import html_page, runs
from dist_repro.diff.checkpoints import compare_checkpoints
from dist_repro.diff.plain_files import compare_files
from dist_repro.diff.report import Report
from dist_repro.errors import ReproError, name_ranks
from dist_repro.storage.paths import folder_at
from dist_repro.trace.segments import histories
from dist_repro.verify import watched

_VALUES_SHOWN = 20


def _compare(a: str, b: str) -> Report:
    homes = folder_at(a), folder_at(b)
    files = [Path(home.location) for home in homes if not home.remote and Path(home.location).is_file()]
    if len(files) == 2:
        return compare_files(*files)
    if files:
        raise ReproError(
            f"Only {files[0]} is a file. Pass two files, two run directories or two checkpoints. `dist-repro export` "
            "makes a file of a checkpoint."
        )
    for home in homes:
        if not home.names():
            raise ReproError(f"{home.location} does not exist, or is empty. Pass a run, a checkpoint or a file.")
    single = [finding.is_checkpoint(home) for home in homes]
    if single[0] != single[1]:
        raise ReproError("One is a checkpoint and the other is not. Pass two run directories, or two checkpoints.")
    with output.progress() as shown:
        if not single[0] and all(map(histories, homes)):
            track = functools.partial(shown.track, description="Comparing ranks")
            return runs.compare_traces(*homes, track=track, explain_watched=watched.difference)
        step = None
        if not single[0]:
            step = max(set(store_in(homes[0]).steps()) & set(store_in(homes[1]).steps()), default=None)
            if step is None:
                raise ReproError(
                    f"{a} or {b} has no trace, and they have no checkpoint of the same step, so there is nothing "
                    "to compare. Pass the directories of two runs that have taken steps."
                )
        report = compare_checkpoints(
            *(open_checkpoint(path, step) for path in shown.track([a, b], description="Reading"))
        )
    if step is not None:
        report.notes.append("A run has no trace, so the newest checkpoint that both have is compared.")
    return report


def _show(report: Report) -> None:
    scope = f"{report.steps:,} shared steps" if report.compared == "traces" else "the checkpoints' state"
    scope = "the files' values" if report.compared == "files" else f"{scope} on {name_ranks(report.ranks)}"
    output.say(f"{report.verdict.capitalize()}: {scope}.", "bold red" if report.first_difference else "bold green")
    if report.first_difference and report.compared != "files":
        output.say()
        output.difference(report.first_difference)
    if report.values:
        output.say()
        output.table(
            ["Value", "On", "Difference"],
            [(v.path, name_ranks(v.ranks), v.detail) for v in report.values[:_VALUES_SHOWN]],
        )
        if len(report.values) > _VALUES_SHOWN:
            output.say(f"and {len(report.values) - _VALUES_SHOWN:,} more, which --json lists.")
    if settings := report.settings():
        output.say()
        output.table(["Setting", "A", "B"], [(name, *values) for name, values in settings.items()])
    for note in report.notes:
        output.say(f"\nNote: {note}", "yellow")


def diff(
    a: Annotated[str, typer.Argument(help="A run's directory, one checkpoint, or a .pt or .safetensors file.")],
    b: Annotated[str, typer.Argument(help="The one to compare it with, of the same kind.")],
    html: Annotated[Optional[Path], typer.Option(metavar="FILE", help="Also write the report as a web page.")] = None,
    as_json: output.AsJson = False,
) -> None:
    """Find the first step at which two runs differ, and the likely cause.

    Runs are compared by their traces, over the steps that both have. Checkpoints and files are compared tensor by
    tensor.

    Example: `dist-repro diff runs/a runs/b`

    Exit status: 0 identical, 1 different, 2 unusable input.
    """
    with output.refusals(as_json):
        report = _compare(a, b)
        if html is not None:
            html.write_text(html_page.render(report), "utf-8", "backslashreplace")
    if as_json:
        output.print_json(report.as_json())
    else:
        _show(report)
    raise typer.Exit(output.BAD if report.first_difference else output.GOOD)
