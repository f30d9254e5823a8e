"""Builds the objects that `packing.py` has packed. It runs no code of their classes, and imports nothing of the user's.

First every object that can be changed is made, empty. Then come those that are made from their parts, such as tuples.
Last the first ones are filled.
"""

from __future__ import annotations

import functools
import itertools
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import Any, Callable, TypeVar

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint import classes, leaves, views
from dist_repro.checkpoint.packing import Table

T = TypeVar("T")

_PENDING: Any = object()
#: By id, the sets whose items have come from a checkpoint.
rebuilt_sets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_if_set(container: T) -> T:
    if isinstance(container, set):
        rebuilt_sets[id(container)] = container
    return container


class Missing(Exception):
    """The saved run had something that this one lacks, and that cannot be built. Its text says what."""


def _listed(column: Any) -> Any:
    return column.tolist() if isinstance(column, np.ndarray) else column


def _with_role(tensor: Any, role: str) -> object:
    if role.endswith("parameter"):
        return sys.modules["torch"].nn.Parameter(tensor, role == "parameter")
    return tensor.requires_grad_() if role == "leaf" else tensor


_MADE_FROM_PARTS: dict[str, Callable[[list[Any]], object]] = {
    "rest": iter,
    "view": lambda parts: views.at(*parts),
    "weak": lambda parts: weakref.ref(*parts),
    "method": lambda parts: getattr(*parts),
    "partial": lambda parts: functools.partial(parts[0], *parts[1], **dict(parts[2])),
}


def unpack(tables: Sequence[Table], outside: Callable[[str], object] | None) -> list[Any]:
    """Return all values, by their numbers. `outside` gives the objects that were packed as names, or None.

    Without it no class or function is looked up: an object comes back as a namespace, and a function as its name.
    """
    return _Unpacking(tables, outside).values


class _Unpacking:
    def __init__(self, tables: Sequence[Table], outside: Callable[[str], object] | None) -> None:
        self._outside = outside
        self._found: dict[tuple[str, ...], Any] = {}
        self.values: list[Any] = []
        starts = []
        for table in tables:
            starts.append(len(self.values))
            self.values += self._empty(table)
        placed = list(zip(starts, tables))
        self._make_from_parts([pair for pair in reversed(placed) if self.values[pair[0]] is _PENDING])
        # A key may take its hash from its fields, so dicts and sets come last.
        for fill, kinds in ((self._fill_fields, ("record", "arrays")), (self._fill_items, ("record", "objects"))):
            for start, table in reversed(placed):
                if table["kind"] in kinds:
                    fill(self.values[start : start + table["count"]], table)

    def _find(self, name: list[str]) -> Any:
        if tuple(name) not in self._found:
            self._found[tuple(name)] = classes.find_code(name) if self._outside else ".".join(name)
        if self._found[tuple(name)] is None:
            raise Missing(f"{name[1].partition('[')[0]} of the module {name[0]} is not defined")
        return self._found[tuple(name)]

    def _class(self, table: Table) -> Any:
        base = classes.BASES[table["base"]]
        if table["class"] is None or self._outside is None:
            return types.SimpleNamespace if base is object else base
        cls = self._find(table["class"])
        if not (isinstance(cls, type) and classes.can_build(cls) and classes.base_of(cls) is base):
            raise Missing(f"{table['class'][1]} is another sort of class now")
        return cls

    def _empty(self, table: Table) -> Any:
        kind, count = table["kind"], table["count"]
        if kind == "values" and "same" in table:
            return [table["same"] and next(iter(table["same"].values()))] * count
        if kind == "values":
            return list(table["scalars"]) if "scalars" in table else _listed(next(iter(table["values"].values())))
        if kind == "named":
            return list(map(self._named, table["names"]))
        if kind == "code":
            return list(map(self._find, table["names"]))
        if kind == "leaves":
            return list(map(leaves.named(table["leaf"]).build, table["parts"]))
        if kind == "arrays":
            return [_with_role(one, table["role"]) for one in table["values"]] if table["role"] else table["values"]
        if kind == "objects":
            return [np.empty(table["shape"], object) for _ in range(count)]
        if kind in _MADE_FROM_PARTS or table["base"] in ("tuple", "frozenset"):
            return [_PENDING] * count
        cls = self._class(table)
        return [classes.base_of(cls).__new__(cls) for _ in range(count)]

    def _named(self, name: str) -> object:
        if self._outside is None or (found := self._outside(name)) is None:
            raise Missing(f"{name or 'an object'} is not there")
        return found

    def _at(self, numbers: Any) -> list[Any]:
        if type(numbers) is range:
            return self.values[numbers.start : numbers.stop]
        return list(map(self.values.__getitem__, _listed(numbers)))

    def _rows(self, table: Table, key: str = "items") -> Iterator[list[Any]]:
        items = self._at(table[key])
        ends = list(itertools.accumulate(_listed(table["lengths"])))
        return iter([items]) if len(ends) == 1 else (items[start:end] for start, end in zip([0, *ends], ends))

    def _make_from_parts(self, waiting: list[tuple[int, Table]]) -> None:
        """Parts mostly come after their holders, so going backwards makes nearly all in one round."""
        values, left = self.values, -1
        while waiting:
            before, left = left, 0
            for start, table in waiting:
                make = self._maker(table)
                for number, parts in enumerate(self._rows(table), start):
                    if values[number] is _PENDING and id(_PENDING) in map(id, parts):
                        left += 1
                    elif values[number] is _PENDING:
                        values[number] = make(parts)
            if left == before:
                raise ValueError("a tuple contains itself")
            waiting = waiting if left else []

    def _maker(self, table: Table) -> Callable[[list[Any]], object]:
        if table["kind"] == "record":
            make = classes.make_tuple if table["base"] == "tuple" else frozenset.__new__
            return functools.partial(make, self._class(table))
        return _MADE_FROM_PARTS[table["kind"]] if self._outside else tuple

    def _fill_fields(self, rows: list[Any], table: Table) -> None:
        for name, column in table.get("fields", {}).items():
            for row, value in zip(rows, self._at(column)):
                if self._outside or type(row) is types.SimpleNamespace:
                    objects.set_attribute(row, name, value)

    def _fill_items(self, rows: list[Any], table: Table) -> None:
        if table["kind"] == "objects":
            for row, items in zip(rows, self._rows(table)):
                for index, item in enumerate(items):
                    row[np.unravel_index(index, row.shape) if row.ndim != 1 else index] = item
            return
        base = classes.BASES[table["base"]]
        for row, option in zip(rows, self._at(table.get("option", []))):
            if base is deque:
                deque.__init__(row, (), option)
            elif self._outside:
                base.__init__(row, option)
        put = OrderedDict.__setitem__ if base is OrderedDict else dict.__setitem__
        for key, column in table.get("columns", {}).items():
            for row, value in zip(rows, self._at(column)):
                put(row, key, value)
        if "keys" in table:
            for row, keys, items in zip(rows, self._rows(table, "keys"), self._rows(table)):
                for key, item in zip(keys, items):
                    put(row, key, item)
        elif base in (list, deque, set):
            for row, items in zip(rows, self._rows(table)):
                (set.update if base is set else base.extend)(note_if_set(row), items)
