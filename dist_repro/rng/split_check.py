"""Refuses a random split that differs between ranks, where no collective call is possible.

Each rank leaves a note of its splits in a temporary folder, so only ranks on one host are compared.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dist_repro import job, objects
from dist_repro.errors import ReproError
from dist_repro.frameworks import is_instance
from dist_repro.process.shutdown import before_exit

#: A split is known by which of the first so many rows it holds.
_ROWS = 2048

Note = TypeVar("Note")


def _folder() -> Path:
    return Path(tempfile.gettempdir(), f"dist-repro-splits-{job.launch_id()}")


def clean_up_at_exit() -> None:
    def remove(pid: int, folder: Path) -> None:
        if os.getpid() == pid:
            shutil.rmtree(folder, ignore_errors=True)

    with suppress(OSError):
        before_exit("splits", functools.partial(remove, os.getpid(), _folder()))


def _is_per_rank(dataset: object) -> bool:
    return bool(objects.attributes_of(dataset).get("dist_repro_per_rank"))


def _parts(node: objects.Node[str]) -> Iterator[tuple[str, object]]:
    if not _is_per_rank(node.value):
        for value in objects.attributes_of(node.value).values():
            candidates = value if type(value) is list and len(value) <= 64 else [value]
            yield from (("", one) for one in candidates if is_instance(one, "torch.utils.data", "Dataset"))


def _subsets(dataset: object) -> Iterator[object]:
    for node in objects.walk([("", dataset)], _parts, max_depth=4):
        if is_instance(node.value, "torch.utils.data", "Subset") and not _is_per_rank(node.value):
            yield node.value


def _read(path: Path) -> list[Any]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _exchange(name: str, note: Note) -> list[Note]:
    """Leave this rank's nth note of a name, and return the nth of the ranks that have been here before."""
    folder = _folder()
    folder.mkdir(mode=0o700, exist_ok=True)
    own = folder / f"{name}.{job.current().rank}"
    earlier = _read(own)
    number = earlier.index(note) if note in earlier else len(earlier)
    if number == len(earlier):
        with open(own, "a") as file:
            print(json.dumps(note), file=file)
    return [notes[number] for path in folder.glob(f"{name}.*") if len(notes := _read(path)) > number]


def _overlaps_partly(subset: Any, kind: str) -> bool:
    """Disjoint shares are made on purpose."""
    indices = np.asarray(subset.indices)
    rows = sorted(set(indices[indices < _ROWS].tolist()))
    others = _exchange(f"{kind}-{len(subset)}-of-{len(subset.dataset)}", rows)
    return any(theirs != rows and not set(rows).isdisjoint(theirs) for theirs in others)


def compare(dataset: object, kind: str) -> None:
    """`kind` keeps apart the places that it is called from."""
    with suppress(OSError, TypeError, ValueError):
        if job.current().world_size > 1 and any(_overlaps_partly(one, kind) for one in _subsets(dataset)):
            raise ReproError(
                "This dataset is another random split than on other ranks, so they would train on rows that this one "
                "holds out. After init() each rank draws its own numbers. Make the split inside "
                "`with dist_repro.shared('setup'):`. If each rank splits data of its own, say so with an attribute on "
                "the Subset: subset.dist_repro_per_rank = True."
            )


def compare_outcome(rows: int, outcome: str) -> None:
    """For a `random_split` that has drawn from a generator which the script itself has seeded."""
    with suppress(OSError, ValueError):
        if job.current().world_size > 1 and set(_exchange(f"random_split-{rows}", outcome)) != {outcome}:
            raise ReproError(differs_between_ranks(rows))


def differs_between_ranks(rows: object) -> str:
    return (
        f"random_split has split {rows} rows otherwise on another rank, so each would train on rows that the other "
        "holds out. Has the script seeded torch by rank, or split on one rank alone? Make the split inside "
        "`with dist_repro.shared('split'):`. If the ranks differ on purpose, pass random_split a generator."
    )
