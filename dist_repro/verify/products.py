"""Compares the files that a resumed job has saved with those of the straight run."""

from __future__ import annotations

import filecmp
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dist_repro.diff import plain_files
from dist_repro.diff.report import Difference
from dist_repro.errors import ReproError
from dist_repro.verify import saves
from dist_repro.verify.launches import Outcome
from dist_repro.verify.saves import Kind

#: How `diff` begins to describe numbers and arrays. Text and flags are settings, such as the path to resume from.
_RESULT = re.compile(r"-?([0-9]|inf\b|nan\b)|(b?float|u?int|complex|bool)\w* ?\(|only in A")
#: What counts in a trainer's checkpoint. Its counters and generators also tell how the job has got there.
_WEIGHTS = re.compile(r"(b?float|complex)\w* \(")
#: How `diff` describes a list or an array that has another length.
_SHORTER = re.compile(r"only in|.*\) against \w+ \(")
#: A number in a JSON file with fewer characters may be a rounded time.
_PRECISE = 9
_NAMED = 4


class Product(NamedTuple):
    """The newest files of one series."""

    #: The steps done at each time that they were written.
    steps: list[int]
    kind: int
    by_trainer: bool
    #: By the script's path, the copy that its writer has made. Some may not exist.
    copies: dict[str, Path]

    @property
    def step(self) -> int:
        return self.steps[-1]


Products = dict[str, Product]


def of(outcome: Outcome) -> Products:
    found, files = Products(), outcome.files
    for series, about in saves.by_series(files).items():
        count = about["counts"][-1]
        newest = [path for path in sorted(files) if saves.series_of(path) == series and count in files[path]["counts"]]
        # Where several ranks write one file, chance decides what it holds.
        writers = {path: sum(path in report.written for report in outcome.reports) for path in newest}
        copies = {path: saves.copy_of(path, count if writers[path] == 1 else -1, outcome.kept) for path in newest}
        found[series] = Product(about["counts"], about["kind"], about["by_trainer"], copies)
    return found


def supersede(files: Products, newer: Products, spared: Products) -> None:
    """Take over a later launch's files, and free the space of the copies that they replace."""
    for series, product in newer.items():
        older = files.get(series)
        if older and older is not spared.get(series):
            for copy in older.copies.values():
                copy.unlink(missing_ok=True)
        files[series] = product._replace(steps=[*older.steps, *product.steps]) if older else product


def _numbers(value: object, path: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _numbers(item, f"{path}.{key}" if path else key)
    elif isinstance(value, float) and len(repr(value)) >= _PRECISE:
        yield path, value


def _differing(a: Path, b: Path) -> dict[str, str] | None:
    """By path, how the numbers in two files differ. None if their bytes differ and their format is unknown."""
    with suppress(OSError, ReproError):
        if filecmp.cmp(a, b, shallow=False):
            return {}
        with suppress(ValueError):
            ours, theirs = (dict(_numbers(json.loads(one.read_bytes()))) for one in (a, b) if _is_json(one))
            return {n: f"{ours[n]} against {theirs[n]}" for n in ours if ours[n] != theirs.get(n, ours[n])}
        values = plain_files.compare_files(a, b).values
        return {value.path: value.detail for value in values if _RESULT.match(value.detail)}
    return None


def _is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == b"{"


@dataclass
class Files:
    """What two straight runs have saved. A value that differs between them, such as a time, is excused."""

    straight: Products
    again: Products
    #: What a job had saved at its first kill. A value that has not changed since is a setting.
    early: Products = field(default_factory=dict)
    #: By what was compared in them, the paths.
    compared: dict[str, set[str]] = field(default_factory=dict)
    not_compared: set[str] = field(default_factory=set)
    logs: set[str] = field(default_factory=set)

    def _checkpoints(self, starts: Sequence[int]) -> set[str]:
        """The series that the resumes have gone on from. When those are saved may depend on the launch."""
        scores = {
            series: (len(set(starts).intersection(one.steps)), one.kind, len(one.steps))
            for series, one in self.straight.items()
        }
        return {series for series, score in scores.items() if score[0] and score == max(scores.values())}

    def difference(self, resumed: Mapping[str, Product], starts: Sequence[int], signalled: range) -> Difference | None:
        """`signalled` has the steps after which a signal may have made the job save, at any point of its loop."""
        checkpoints = self._checkpoints(starts)
        for series, ours in self.straight.items():
            again, theirs = self.again.get(series), resumed.get(series)
            if theirs is None or again is None or again.step != ours.step or theirs.step in signalled:
                theirs = None
            is_regular = again and again.steps == ours.steps and not (signalled or ours.by_trainer)
            extra = set(theirs.steps) - set(ours.steps) if theirs and is_regular else ()
            if theirs and extra and ours.kind == Kind.TENSORS and series not in checkpoints:
                name = Path(next(iter(theirs.copies))).name
                return _difference(min(extra), [name], f"the file {name}, which only the resumed job saves here")
            for index, path in enumerate(ours.copies):
                found = self._values(series, index, theirs) if theirs and theirs.step == ours.step else None
                if found is None:
                    self.not_compared.update([path] if ours.kind != Kind.TEXT else [])
                elif not found:
                    self._note_compared(ours, path)
                elif series not in checkpoints and _is_log(ours, found):
                    self.logs.add(path)
                else:
                    name, detail = next(iter(found.items()))
                    return _difference(ours.step, list(found), f"{name} in the file {Path(path).name} ({detail})")
        return None

    def _note_compared(self, product: Product, path: str) -> None:
        if not (product.by_trainer and product.kind == Kind.TEXT):
            self.compared.setdefault("float tensors" if product.by_trainer else "values", set()).add(path)

    def _values(self, series: str, index: int, theirs: Product) -> dict[str, str] | None:
        ours = self.straight[series]

        def against(other: Product) -> dict[str, str] | None:
            if len(other.copies) != len(ours.copies):
                return None
            return _differing(*(list(one.copies.values())[index] for one in (ours, other)))

        found = against(theirs)
        if found and ours.by_trainer:
            found = {path: detail for path, detail in found.items() if _WEIGHTS.match(detail)}
        if not found:
            return found
        if (unsteady := against(self.again[series])) is None:
            return None
        early = self.early.get(series)
        changing = against(early) if early and early.step < ours.step else None
        settings = {path for path, detail in found.items() if path not in (changing or {}) and "(" not in detail}
        excused = unsteady.keys() | (set() if changing is None else settings)
        return {path: detail for path, detail in found.items() if path not in excused}


def _is_log(product: Product, found: Mapping[str, str]) -> bool:
    """Whether it is a history or a status that is written anew as training goes on."""
    return any(map(_SHORTER.match, found.values())) or (len(product.steps) > 1 and product.kind == Kind.TEXT)


def _difference(count: int, names: list[str], description: str) -> Difference:
    return Difference(
        max(0, count - 1),
        [0],
        "state",
        names[:_NAMED],
        description,
        "saved file",
        "The resumed job trains alike, but saves other values. What they are computed from, such as an average or the "
        "best score so far, starts afresh. Save it in the checkpoint, and restore it when resuming.",
    )
