"""A cheap fingerprint of what a dataset holds. It reads no sample, since that could open files or change the dataset.

It covers evenly spaced rows of each array, list or table that has one row for each sample.
"""

from __future__ import annotations

import itertools
import os
import re
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dist_repro import objects
from dist_repro.data.reader import ROWS_COMPARED
from dist_repro.frameworks import is_instance
from dist_repro.trace import fingerprints

#: Of the datasets that one is made of, so many are looked at.
_MAX_PARTS = 64
#: Of a row that is an array, about so many values.
_MAX_VALUES = 4096


@dataclass
class _Column:
    rows: list[object]
    #: Whether it stands in a tuple or a dict of columns, as in a `TensorDataset`.
    is_grouped: bool = False


def _portable(value: Any, depth: int = 2) -> object:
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


def _sample(column: Any, size: int) -> _Column | None:
    """Evenly spaced rows of a column. None unless it has `size` rows."""
    places = range(0, size, max(1, size // ROWS_COMPARED))
    if is_instance(column, "pandas", "DataFrame") or is_instance(column, "pandas", "Series"):
        return _Column([column.iloc[[place]].to_numpy() for place in places]) if len(column) == size else None
    is_array = hasattr(column, "reshape") and len(getattr(column, "shape", ())) > 0
    if (is_array or isinstance(column, (list, tuple))) and len(column) == size:
        return _Column([column[place] for place in places])
    return None


def _is_known(cls: type) -> bool:
    return objects.is_known_library(objects.package_of(cls.__module__))


def _members(dataset: object) -> list[Any]:
    """The attributes of the object and of its own classes, in the order of their names."""
    classes = [cls for cls in type(dataset).__mro__ if not _is_known(cls)]
    found = {name: value for cls in reversed(classes) for name, value in vars(cls).items()}
    found.update(objects.attributes_of(dataset))
    exempt = objects.exempt_names(type(dataset), found)
    return [found[name] for name in sorted(found) if name not in exempt and name[:2] != "__"]


def _is_dataset(value: object) -> bool:
    cls = type(value)
    is_foreign = _is_known(cls) and "Dataset" not in str(cls.__mro__)
    return hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not is_foreign


def _grouped(group: Any, size: int) -> Iterator[_Column]:
    members = group.values() if isinstance(group, Mapping) else group
    columns = (_sample(member, size) for member in itertools.islice(members, _MAX_PARTS))
    return (_Column(column.rows, is_grouped=True) for column in columns if column)


def _inside(dataset: Any) -> Iterator[object]:
    """A dataset's own columns, and the datasets that it is made of."""
    size = len(dataset)
    if is_instance(dataset, "datasets", "Dataset"):
        table = dataset.data
        places = range(0, len(table), len(table) // ROWS_COMPARED + 1)
        yield _Column([table.slice(place, 1).to_pylist() for place in places])
    elif column := _sample(dataset, size):
        yield column
    else:
        for value in _members(dataset):
            holds_parts = isinstance(value, (list, tuple)) and len(value) > 0 and _is_dataset(value[0])
            for member in value[:_MAX_PARTS] if holds_parts else [value]:
                if column := _sample(member, size):
                    yield column
                elif _is_dataset(member) or (isinstance(member, list) and hasattr(dataset, "indices")):
                    yield member
            if type(value) in (dict, list, tuple) or isinstance(value, UserDict):
                yield from _grouped(value, size)


def _columns(dataset: object) -> list[_Column]:
    """The columns of a dataset and of its parts. Checkpoints store the fingerprint, so their order is frozen."""
    parts = itertools.count()

    def children(node: objects.Node[str]) -> Iterable[tuple[str, object]]:
        if isinstance(node.value, _Column) or next(parts) >= _MAX_PARTS:
            return ()
        return (("", child) for child in _inside(node.value))

    nodes = objects.walk([("", dataset)], children, depth_first=True)
    return [node.value for node in nodes if isinstance(node.value, _Column)]


def _hash(columns: list[_Column]) -> str:
    return fingerprints.of([list(map(_portable, column.rows)) for column in columns]).result() if columns else ""


def fingerprint(dataset: object) -> str | None:
    """A hash of some rows, and after a "+" one of the grouped columns' rows. None if no content can be seen."""
    with suppress(Exception):  # a dataset is the user's code, and this is only a diagnostic
        columns = _columns(dataset)
        plain, grouped = (_hash([one for one in columns if one.is_grouped is kind]) for kind in (False, True))
        return f"{plain}+{grouped}" if grouped else plain or None
    return None
