"""Warns of a random split that differs between ranks, where no collective call is possible.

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
from typing import Any

import numpy as np

from dist_repro import job
from dist_repro.errors import warn
from dist_repro.frameworks import is_instance
from dist_repro.process.shutdown import before_exit

#: A split is known by which of the first so many rows it holds.
_ROWS = 2048


def _folder() -> Path:
    return Path(tempfile.gettempdir(), f"dist-repro-splits-{job.launch_id()}")


def clean_up_at_exit() -> None:
    def remove(pid: int, folder: Path) -> None:
        if os.getpid() == pid:
            shutil.rmtree(folder, ignore_errors=True)

    with suppress(OSError):
        before_exit("splits", functools.partial(remove, os.getpid(), _folder()))


def _subsets(dataset: Any, depth: int = 4) -> Iterator[Any]:
    if is_instance(dataset, "torch.utils.data", "Subset"):
        yield dataset
    for part in getattr(dataset, "__dict__", {}).values() if depth else ():
        for one in part if type(part) is list and len(part) <= 64 else [part]:
            if is_instance(one, "torch.utils.data", "Dataset"):
                yield from _subsets(one, depth - 1)


def _read(path: Path) -> list[Any]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def _overlaps_partly(subset: Any, kind: str) -> bool:
    """Each rank's nth split of a size is compared with the others' nth. Disjoint shares are made on purpose."""
    indices, folder = np.asarray(subset.indices), _folder()
    rows, name = sorted(set(indices[indices < _ROWS].tolist())), f"{kind}-{len(subset)}-of-{len(subset.dataset)}"
    folder.mkdir(mode=0o700, exist_ok=True)
    own = folder / f"{name}.{job.current().rank}"
    if rows in (earlier := _read(own)):
        return False
    with open(own, "a") as file:
        print(json.dumps(rows), file=file)
    others = (splits[len(earlier)] for path in folder.glob(f"{name}.*") if len(splits := _read(path)) > len(earlier))
    return any(theirs != rows and not set(rows).isdisjoint(theirs) for theirs in others)


def compare(dataset: Any, kind: str) -> None:
    """`kind` keeps apart the places that it is called from."""
    leaks = False
    with suppress(OSError, TypeError, ValueError):
        leaks = job.current().world_size > 1 and any(_overlaps_partly(one, kind) for one in _subsets(dataset))
    if leaks:
        warn(
            "This dataset is another random split than on other ranks, so they train on rows that this one holds out. "
            "After init() each rank draws its own numbers. Make the split inside `with dist_repro.shared('setup'):`, "
            "or call dist_repro.init(seed, per_rank=False)."
        )
