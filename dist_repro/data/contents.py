"""A cheap fingerprint of what a dataset holds. It reads no sample, since that could open files or change the dataset.

It covers evenly spaced rows of each array, list or table that has one row for each sample.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dist_repro.data.reader import ROWS_COMPARED
from dist_repro.frameworks import is_instance
from dist_repro.process import packages
from dist_repro.rng.dataset_generators import EXEMPT, attributes_of
from dist_repro.trace import fingerprints

#: Of the datasets that one is made of, so many are looked at.
_MAX_PARTS = 64
#: Of a row that is an array, about so many values.
_MAX_VALUES = 4096


def _portable(value: Any, depth: int = 2) -> Any:
    """A row in a form that is alike on every host. A file counts by its name, as the data may be mounted elsewhere."""
    if isinstance(value, (str, os.PathLike)):
        text = str(value)
        return re.split(r"[/\\]", text)[-1] if re.match(r"/|\.\.?/|~/|\w+://|[A-Z]:\\", text) else text
    if isinstance(value, (list, tuple)) and depth:
        return [_portable(item, depth - 1) for item in value[:16]]
    if isinstance(value, dict) and depth:
        return {key: _portable(item, depth - 1) for key, item in value.items()}
    if hasattr(value, "shape") and hasattr(value, "reshape"):
        flat = value.reshape(-1)
        return _portable(flat.tolist(), depth) if getattr(flat.dtype, "kind", "") in ("O", "U") else flat[:_MAX_VALUES]
    return value


def _rows(column: Any, size: int) -> list[Any] | None:
    """Evenly spaced rows of a column. None unless it has `size` rows."""
    places = range(0, size, max(1, size // ROWS_COMPARED))
    if is_instance(column, "pandas", "DataFrame") or is_instance(column, "pandas", "Series"):
        return [column.iloc[[place]].to_numpy() for place in places] if len(column) == size else None
    is_array = hasattr(column, "reshape") and len(getattr(column, "shape", ())) > 0
    if (is_array or isinstance(column, (list, tuple))) and len(column) == size:
        return [column[place] for place in places]
    return None


def _members(dataset: Any) -> dict[str, Any]:
    """The attributes of the object and of its own classes."""
    classes = [cls for cls in type(dataset).__mro__ if not packages.is_known_library(packages.top(cls.__module__))]
    found = {name: value for cls in reversed(classes) for name, value in vars(cls).items()}
    found.update(attributes_of(dataset))
    return {name: value for name, value in found.items() if name not in found.get(EXEMPT, ()) and name[:2] != "__"}


def _is_dataset(value: Any) -> bool:
    cls = type(value)
    is_foreign = packages.is_known_library(packages.top(cls.__module__)) and "Dataset" not in str(cls.__mro__)
    return hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not is_foreign


def _columns(dataset: Any, seen: set[int]) -> Iterator[list[Any]]:
    if id(dataset) in seen or len(seen) >= _MAX_PARTS:
        return
    seen.add(id(dataset))
    size = len(dataset)
    if is_instance(dataset, "datasets", "Dataset"):
        table = dataset.data
        yield [table.slice(place, 1).to_pylist() for place in range(0, len(table), len(table) // ROWS_COMPARED + 1)]
    elif (rows := _rows(dataset, size)) is not None:
        yield rows
    else:
        for _, value in sorted(_members(dataset).items()):
            holds_parts = isinstance(value, (list, tuple)) and len(value) > 0 and _is_dataset(value[0])
            for member in value[:_MAX_PARTS] if holds_parts else [value]:
                if (rows := _rows(member, size)) is not None:
                    yield rows
                elif _is_dataset(member) or (isinstance(member, list) and hasattr(dataset, "indices")):
                    yield from _columns(member, seen)


def fingerprint(dataset: Any) -> str | None:
    """A hash of some rows of the dataset. None if nothing of its content can be seen."""
    with suppress(Exception):  # a dataset is the user's code, and this is only a diagnostic
        columns = [[_portable(row) for row in rows] for rows in _columns(dataset, set())]
        return fingerprints.of(columns).result() if columns else None
    return None
