"""Puts back the user's files that `watch.file_guard` has kept, and names any that changed unseen."""

from __future__ import annotations

import itertools
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dist_repro.errors import ReproError
from dist_repro.process import verify_plan, verify_reports
from dist_repro.watch import file_guard

#: So many files at most are looked at, in each place.
_MAX_FILES = 20_000


class NotRestored(ReproError):
    """The scratch folder holds the only copy of a file."""


def paths_in(path: Path) -> list[Path]:
    return [Path(json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def _files(root: Path) -> Iterator[str]:
    if root.is_file():
        yield str(root)
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith((".", "dist-repro-verify-", "__pycache__"))]
        yield from (os.path.join(folder, name) for name in names)


def _stamp(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        return (found := os.lstat(path)).st_size, found.st_mtime_ns
    return None


def _listed(paths: Sequence[str]) -> str:
    first = ", ".join(sorted(paths)[:5])
    return first if len(paths) <= 5 else f"{first} and {len(paths) - 5} more"


def _is_in(path: Path, folders: Sequence[Path]) -> bool:
    return any(folder == path or folder in path.parents for folder in folders)


class UserFiles:
    def __init__(self, scratch: Path, command: Sequence[str]) -> None:
        self._scratch, self._kept = scratch, scratch / file_guard.KEPT
        self._kept.mkdir()
        words = (word.rpartition("=")[2] for word in command[1:] if "\0" not in word)
        self._places = list({Path(os.path.realpath(word)) for word in (".", *words) if 0 < len(word) < 256})
        files = (path for place in self._places for path in itertools.islice(_files(place), _MAX_FILES))
        self._before = {path: _stamp(path) for path in files}
        #: The files that launches had overwritten or deleted.
        self.restored: set[str] = set()

    def restore(self) -> None:
        """Put the user's files back as they were.

        New files that training has written are removed too, or the next launch might resume from them. Downloads stay.
        """
        found = ((json.loads(note.read_text()), note.with_suffix("")) for note in self._kept.glob("*.json"))
        notes = sorted((name, was, copy) for (name, was), copy in found)
        runs = [run for launch in self._scratch.glob(f"*/{verify_plan.RUNS}") for run in paths_in(launch)]
        reports = list(self._scratch.glob(f"*/{verify_reports.TRAINING}"))
        began = min((report.stat().st_mtime_ns for report in reports), default=None)
        for name, was, _ in reversed(notes):
            if was == "absent":
                with suppress(OSError):
                    self._remove_new(Path(name), runs, began)
        made = {Path(name) for name, was, _ in notes if was == "absent"}
        for name, was, copy in notes:
            if not made.isdisjoint(Path(name).parents):
                continue  # a program that we do not watch has written it, into a folder that the launch made
            try:
                self._put_back(name, was, copy)
            except OSError as error:
                raise NotRestored(f"Cannot put {name} back ({error}). Its content is in {copy}.") from None
        for path in [*self._kept.iterdir(), *reports]:
            path.unlink()

    def _remove_new(self, path: Path, runs: Sequence[Path], began: int | None) -> None:
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        elif _is_in(path, runs) or (began and path.lstat().st_mtime_ns >= began and _is_in(path, self._places)):
            path.unlink()

    def _put_back(self, name: str, was: str, copy: Path) -> None:
        if was == "folder":
            os.makedirs(name, exist_ok=True)
        elif was == "file" and os.path.lexists(copy) and _stamp(name) != _stamp(str(copy)):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            if os.path.islink(name) or copy.is_symlink():
                Path(name).unlink(missing_ok=True)
            shutil.copy2(copy, name, follow_symlinks=False)
            self.restored.add(name)

    def notes(self) -> list[str]:
        """What to tell the user about their files."""
        changed = [path for path, stamp in self._before.items() if _stamp(path) != stamp and path not in self.restored]
        notes = []
        if self.restored:
            names = _listed(list(self.restored))
            notes.append(f"The command overwrote or deleted {names}. The earlier content has been put back.")
        if changed:
            notes.append(
                f"{_listed(changed)} changed meanwhile, in a way that could not be undone. Check whether the command "
                "did that."
            )
        return notes
