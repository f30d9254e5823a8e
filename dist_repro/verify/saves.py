"""Tells a script's checkpoints from its logs, by how its ranks have written them."""

from __future__ import annotations

import enum
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict


class Kind(enum.IntEnum):
    """In the order of how likely such a file is a checkpoint."""

    #: Appended to, or held open during training.
    LOG = 0
    TEXT = 1
    BINARY = 2
    TENSORS = 3


class File(TypedDict):
    #: The steps done each time that it was written anew.
    counts: list[int]
    size: int
    kind: int
    #: Whether a trainer has decided what it holds, and not the script.
    by_trainer: bool


Files = Mapping[str, File]


def series_of(path: str) -> str:
    """What a path shares with those of the other steps and ranks."""
    return re.sub(r"[0-9]+", "0", path)


def copy_of(path: str, count: int, kept: str) -> Path:
    """Where a file's writer puts a copy of it."""
    return Path(kept, f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:24]}-{count}")


def merged(written: Sequence[Files], noticed: Sequence[Files]) -> dict[str, File]:
    """The files of a whole job, from what each rank has written and has seen change.

    Where no rank is known as the writer, the one that saw the file last counts. It cannot be ahead of the writer.
    """
    found: dict[str, File] = {}
    for path, file in (item for files in written for item in files.items()):
        known = found.get(path, file)
        best = max(known, file, key=lambda one: (one["kind"], one["size"]))
        found[path] = {**best, "counts": sorted({*known["counts"], *file["counts"]})}
    for path in {path for files in noticed for path in files} - found.keys():
        found[path] = max((files[path] for files in noticed if path in files), key=lambda one: one["counts"])
    return {path: file for path, file in found.items() if file["counts"]}


def by_series(files: Files) -> dict[str, File]:
    series: dict[str, list[Files]] = {}
    for path, file in files.items():
        series.setdefault(series_of(path), []).append({series_of(path): file})
    return {name: merged(members, [])[name] for name, members in series.items()}


def likely_checkpoints(files: Files, done: int, after: int = 0) -> dict[str, list[int]]:
    """The series of files that look most like checkpoints, each with the steps done at its saves.

    It leaves out what was first written by step `after`, since a restart did not go on from that.
    """
    series = {name: one for name, one in by_series(files).items() if after < one["counts"][0] < done}
    ranked = [(one["kind"], len(one["counts"]) > 1, one["size"]) for one in series.values()]
    kind, _, size = max(ranked, default=(0, False, 0))
    return {name: one["counts"] for name, one in series.items() if one["kind"] == kind and 2 * one["size"] >= size}
