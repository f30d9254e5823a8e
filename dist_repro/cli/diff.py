"""`dist-repro diff`."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Optional

import typer
from rich.progress import Progress

from dist_repro.checkpoint import finding, manifest
from dist_repro.checkpoint.reading import open_checkpoint
from dist_repro.checkpoint.store_kinds import store_in
from dist_repro.cli import output
from dist_repro.diff import html_page, runs
from dist_repro.diff.checkpoints import compare_checkpoints
from dist_repro.diff.files import distributed
from dist_repro.diff.plain_files import compare_files, compare_folders
from dist_repro.diff.report import Report
from dist_repro.errors import ReproError, name_ranks
from dist_repro.storage.folders import Folder
from dist_repro.storage.local import LocalFolder
from dist_repro.storage.paths import folder_at
from dist_repro.trace.segments import histories
from dist_repro.verify import watched

_VALUES_SHOWN = 20


def _is_ours(home: Folder) -> bool:
    """Other programs write a manifest.json too, so that does not count."""
    return any(map(manifest.DATA_FILE.fullmatch, home.names())) or bool(histories(home) or store_in(home).steps())


def _compare_ours(a: Folder, b: Folder, shown: Progress) -> Report:
    """Two runs, or two of their checkpoints."""
    single = finding.is_checkpoint(a)
    if single != finding.is_checkpoint(b):
        raise ReproError("One is a checkpoint and the other is not. Pass two run directories, or two checkpoints.")
    if not single and histories(a) and histories(b):
        track = functools.partial(shown.track, description="Comparing ranks")
        report = runs.compare_traces(a, b, track=track, explain_watched=watched.difference)
        runs.add_coverage(report, a, b)
        return report
    step = None if single else max(set(store_in(a).steps()) & set(store_in(b).steps()), default=None)
    if not single and step is None:
        raise ReproError(
            f"{a.location} or {b.location} has no trace, and they have no checkpoint of the same step, so there is "
            "nothing to compare. Pass the directories of two runs that have taken steps."
        )
    homes = shown.track([a, b], description="Reading")
    report = compare_checkpoints(*(open_checkpoint(str(home.location), step) for home in homes))
    if step is not None:
        report.notes.append(
            f"A run has no trace, so only the newest checkpoint that both have is compared: step {step}."
        )
    return report


def _compare(a: Folder, b: Folder, shown: Progress) -> Report:
    task = shown.add_task("", visible=False)

    def progress(title: str, done: int, total: int) -> None:
        description = f"{output.text(title)}, in MiB"
        shown.update(task, description=description, completed=done >> 20, total=(total >> 20) + 1, visible=True)

    def compare_runs(*paths: Path) -> Optional[Report]:
        left, right = map(LocalFolder, paths)
        with suppress(ReproError):  # then their files are compared
            return _compare_ours(left, right, shown) if _is_ours(left) and _is_ours(right) else None
        return None

    paths = [Path(home.location) for home in (a, b) if not home.remote]
    if files := [path for path in paths if path.is_file()]:
        if sum(path.is_file() or distributed.is_checkpoint(path) for path in paths) == 2:
            return compare_files(paths[0], paths[1], progress)
        raise ReproError(
            f"Only {files[0]} is a file. Pass two files, two folders, two run directories or two checkpoints. "
            "`dist-repro export` makes a file of a checkpoint."
        )
    for home in (a, b):
        if not home.names():
            raise ReproError(f"{home.location} does not exist, or is empty. Pass a run, a checkpoint or a file.")
    if len(paths) < 2 or _is_ours(a) or _is_ours(b):
        return _compare_ours(a, b, shown)
    return compare_folders(paths[0], paths[1], progress, compare_runs)


def _show(report: Report) -> None:
    style = "bold red" if report.first_difference else "bold green"
    output.say(f"{report.verdict.capitalize()}: {report.scope()}.", style)
    if report.first_difference and report.has_steps:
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
    a: Annotated[str, typer.Argument(help="A run's directory, a checkpoint, a file of tensors, or a folder.")],
    b: Annotated[str, typer.Argument(help="The one to compare it with, of the same kind.")],
    html: Annotated[Optional[Path], typer.Option(metavar="FILE", help="Also write the report as a web page.")] = None,
    as_json: output.AsJson = False,
) -> None:
    """Find the first step at which two runs differ, and the likely cause.

    Runs are compared by their traces, over the steps that both have. Checkpoints, files and folders are
    compared value by value. It reads what torch.save, torch.distributed.checkpoint, safetensors, NumPy and pickle
    write, and runs no code from a file.

    Example: `dist-repro diff runs/a runs/b`

    Exit status: 0 identical, 1 different, 2 unusable input.
    """
    with output.refusals(as_json):
        with output.progress() as shown:
            report = _compare(folder_at(a), folder_at(b), shown)
        if html is not None:
            html.write_text(html_page.render(report), "utf-8", "backslashreplace")
    if as_json:
        output.print_json(report.as_json())
    else:
        _show(report)
    raise typer.Exit(output.BAD if report.first_difference else output.GOOD)
