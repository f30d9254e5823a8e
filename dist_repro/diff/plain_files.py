"""Compares files that other programs have written, and folders of them, value by value."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Callable, NamedTuple, Optional

from dist_repro.checkpoint import finding
from dist_repro.diff import arrays
from dist_repro.diff.files import distributed, formats, values
from dist_repro.diff.files.comparison import Comparison
from dist_repro.diff.files.spans import Span
from dist_repro.diff.report import Difference, Report, Value
from dist_repro.errors import ReproError
from dist_repro.storage import locks
from dist_repro.storage.local import LocalFolder
from dist_repro.trace import lines

#: Is told what is being compared, how many of its bytes are done, and how many it has.
Progress = Callable[[str, int, int], None]
#: Compares two folders if they are runs or checkpoints of ours, and returns None if they are not.
CompareRuns = Callable[[Path, Path], Optional[Report]]

_PIECE = 1 << 22
#: In a run's directory, what is not compared as files.
_OF_A_RUN = (lines.FOLDER, locks.NAME)


def _quiet(title: str, done: int, total: int) -> None:
    pass


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except formats.UnknownFormat:
        raise ReproError(
            f"{what} is not from torch.save, torch.distributed.checkpoint, safetensors, NumPy or pickle, or it is "
            "cut short. Pass one of those, or its folder, in which other files are compared by their bytes."
        ) from None
    except ReproError:
        raise
    except formats.DAMAGE as error:
        raise ReproError(f"{what} is damaged, or cannot be read ({error!s:.200}). Copy or write it again.") from None


def _read(path: Path, other: Path) -> object:
    """The values of a file or of a distributed checkpoint, in the form that suits a comparison with the other."""
    with _reading(path):
        if path.is_dir():
            return distributed.Checkpoint(path).values()
        if path.suffix == other.suffix == ".distcp":
            named = distributed.is_checkpoint(path.parent) and distributed.is_checkpoint(other.parent)
            return distributed.read_shard(path, named=named)
        return formats.read(Span.of(path))


def _files_of(path: Path) -> set[Path]:
    """The files that hold the values of a file or of a distributed checkpoint."""
    with _reading(path):
        return {path / name for name in distributed.Checkpoint(path).files()} if path.is_dir() else {path}


class _Work(NamedTuple):
    report: Report
    progress: Progress
    compare_runs: CompareRuns

    def add(self, where: str, path: str, detail: str) -> None:
        self.report.values.append(Value(": ".join(filter(None, [where, path])) or "the value", [0], detail))

    def advancer(self, title: str, total: int) -> Callable[[int], None]:
        done = 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            self.progress(title, min(done, total), total)

        advance(0)
        return advance

    def values(self, a: Path, b: Path, where: str, read: Callable[[Path, Path], object] = _read) -> None:
        size = sum(file.stat().st_size for file in _files_of(a))
        comparison = Comparison(self.advancer(where or a.name, size))
        with _reading(f"{a} or {b}"):
            comparison.run(read(a, b), read(b, a))
        for path, detail in comparison.found:
            self.add(where, path, detail)
        if comparison.left_out:
            self.report.notes.append(
                f"Only one of {a} and {b} has the metadata {', '.join(comparison.left_out)}, which is not compared."
            )

    def same_bytes(self, a: Path, b: Path, where: str) -> bool:
        if (size := a.stat().st_size) != b.stat().st_size:
            return False
        advance = self.advancer(where, size)
        with a.open("rb") as ours, b.open("rb") as theirs:
            while (piece := ours.read(_PIECE)) == theirs.read(_PIECE):
                if not piece:
                    return True
                advance(len(piece))
        return False

    def files(self, a: Path, b: Path, where: str) -> None:
        """Two files in a folder, which may be of any format."""
        if self.same_bytes(a, b, where):
            return
        with suppress(ReproError):
            return self.values(a, b, where, _json if a.suffix == ".json" else _read)
        ours, theirs = (values.raw_bytes(Span.of(path)) for path in (a, b))
        if ours.shape != theirs.shape:
            return self.add(where, "", f"{ours.shape[0]:,} bytes against {theirs.shape[0]:,}")
        detail = arrays.difference(ours.read(), theirs.read(), "bytes") or "other elements"
        return self.add(where, "", detail.replace("elements", "bytes"))

    def folders(self, a: Path, b: Path, where: str, above: frozenset[tuple[Path, Path]]) -> None:
        if (real := (a.resolve(), b.resolve())) in above:  # links that lead back to a folder that is being compared
            return
        done: set[Path] = set()
        if distributed.is_checkpoint(a) and distributed.is_checkpoint(b):
            self.values(a, b, where)
            done = _files_of(a) | _files_of(b)
        elif where and (report := self.compare_runs(a, b)):
            self.runs(report, where)
            if finding.is_checkpoint(LocalFolder(a)):
                return
            done = {folder / name for folder in (a, b) for name in _OF_A_RUN}
        left, right = ({path.name for path in folder.iterdir() if path not in done} for folder in (a, b))
        for name in sorted(left | right):
            ours, theirs, inner = a / name, b / name, f"{where}/{name}" if where else name
            if name not in left or name not in right:
                self.add(inner, "", f"only in {'A' if name in left else 'B'}")
            elif ours.is_file() and theirs.is_file():
                self.files(ours, theirs, inner)
            elif not (ours.is_dir() and theirs.is_dir()):
                self.others(ours, theirs, inner)
            else:
                self.folders(ours, theirs, inner, above | {real})

    def others(self, a: Path, b: Path, where: str) -> None:
        if (ours := _kind(a)) != (theirs := _kind(b)):
            self.add(where, "", f"{ours} against {theirs}")
        else:
            self.report.notes.append(f"{where} is {ours} in both, so it has no contents to compare.")

    def runs(self, report: Report, where: str) -> None:
        if first := report.first_difference:
            self.add(where, "", f"{first.description}, at step {first.step}")
        elif report.lengths and report.lengths[0] != report.lengths[1]:
            self.add(where, "", "{:,} steps against {:,}".format(*report.lengths))
        self.report.notes.extend(f"{where}: {note}" for note in report.notes)

    def conclude(self) -> Report:
        if names := [value.path for value in self.report.values]:
            advice = "Files do not show where two runs parted. Trace both with `dist-repro run --trace` to see that."
            self.report.first_difference = Difference(0, [0], "state", names, names[0], "earlier step", advice)
        return self.report


def _json(path: Path, other: Path) -> object:
    return json.loads(path.read_bytes())


def _kind(path: Path) -> str:
    if not path.exists():
        return f"a broken link to {os.readlink(path)}"
    return "a file" if path.is_file() else "a folder" if path.is_dir() else "a pipe, socket or device"


def compare_files(a: Path, b: Path, progress: Progress = _quiet) -> Report:
    """Either may also be a folder from `torch.distributed.checkpoint`. Raises if a format is not known."""
    work = _Work(Report(str(a), str(b), "files", [0]), progress, lambda a, b: None)
    work.values(a, b, "")
    return work.conclude()


def compare_folders(
    a: Path, b: Path, progress: Progress = _quiet, compare_runs: CompareRuns = lambda a, b: None
) -> Report:
    """Compare every file: by its values if its format is known, and otherwise by its bytes."""
    work = _Work(Report(str(a), str(b), "folders", [0]), progress, compare_runs)
    work.folders(a, b, "", frozenset())
    return work.conclude()
