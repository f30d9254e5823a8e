"""Packs a graph of objects into a few tables of plain values and arrays, without pickle.

Each value gets a number, and each table holds the values of one form, with a column of numbers for each of their parts.
So a million records take a few arrays, and shared references, cycles and any depth are kept. `unpacking.py` undoes it.

A table has a `kind` and a `count` of values, which are numbered from 0 in the order of the tables. A column is a list,
a range or an array. `items` is one column for all rows, which `lengths` cuts up. Each kind has keys of its own:

    values    `values` or `scalars`, or `same` for one that all rows share. Values stand under the name of the
              attribute that held them.
    arrays    `values`, a `role` if they are parameters or required gradients, and any `fields` such as `grad`
    record    A container or an object: its built-in `base`, its `class`, its `items` and `keys` or a dict's `columns`,
              a column for each of its `fields`, and as `option` a `maxlen` or `default_factory`
    objects   The `shape` and `items` of NumPy's arrays of objects
    leaves    The `parts` of each `leaf`, such as a generator or a pandas table. `leaves.py` lists them.
    named     The `names` of objects that the script has built itself
    code      The `names` of functions, classes and enums' members, each with its module
    rest      The `items` that an iterator over a sequence has left
    method    `items`: an object and a name
    partial   `items`: a function, its arguments and its keywords
    weak      `items`: an object that the script has built itself, to which this is a weak reference
    view      `items`: a base, and a place in it as `views.py` gives it
"""

from __future__ import annotations

import copy
import enum
import functools
import itertools
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Callable

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint import classes, layouts, leaves, tensor_fields, views
from dist_repro.checkpoint.blobs import PIECE
from dist_repro.process import counters, secrets

Table = dict[str, Any]

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
#: From so many values on, a column is an array.
_MANY = 16
#: A dict with no more keys, all of them text, has a column for each.
_KEYS = 32


class Rows(list[Any]):
    """Small contiguous arrays of one shape, type and offset. A checkpoint stores many of them in each blob."""


class Why(enum.Enum):
    #: A file, a connection or a credential, which belongs to the launch.
    RESOURCE = enum.auto()
    #: A function that cannot be found by its name.
    CODE = enum.auto()
    #: State that we cannot read.
    DATA = enum.auto()


class NotPacked(Exception):
    def __init__(self, why: Why, value: object) -> None:
        super().__init__(" ".join(classes.code_name(value)).replace(" ", ".", 1))
        self.why = why


def items_of(mapping: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
    """A dict's items, without running any code of a subclass."""
    return OrderedDict.items(mapping) if isinstance(mapping, OrderedDict) else dict.items(mapping)


def _column(values: Sequence[Any]) -> object:
    cls = type(values[0]) if values else None
    if type(values) is range or len(values) < _MANY:
        return values
    if cls is int:
        return np.array(values, np.int64) if -(1 << 63) <= min(values) <= max(values) < 1 << 63 else values
    return np.array(values) if cls in (float, bool) else values


def _in_order(items: Iterable[Any]) -> list[Any]:
    """A set's items, in an order that is the same in every process if there is one."""
    found = list(items)
    return sorted(found, key=repr) if SCALARS.issuperset(map(type, found)) else found


class Packer:
    def __init__(
        self,
        can_store: Callable[[object], bool],
        outside: Callable[[object], str | None],
        bases: views.Bases | None = None,
    ) -> None:
        """`can_store` tells what needs no packing. `outside` names the objects that whoever unpacks has already."""
        self._can_store, self._outside, self._bases = can_store, outside, bases
        #: By id, the base of each view.
        self._base_of: dict[int, object] = {}
        self.tables: list[Table] = []
        #: By id, the number of each object. The objects are held, so that no id is used twice.
        self.numbers: dict[int, int] = {}
        self._held: list[object] = []
        self._count = 0
        #: A container that is packed without its attributes.
        self.bare: object = None
        self._waiting: deque[Callable[[], None]] = deque()
        self._forms: dict[type, Callable[[Any], tuple[Any, ...]]] = {}

    def add(self, value: object, name: str = "", *, twin: bool = False) -> int:
        """Return its number, or raise `NotPacked` and change nothing. A secret may be told by its `name`.

        With `twin`, what is packed is an equal object, whether or not this one is outside.
        """
        tables, numbers, count = len(self.tables), len(self.numbers), self._count
        try:
            added = self._table(self._form(value), [value], name) if twin else self._numbered([value], name)
            while self._waiting:
                self._waiting.popleft()()
        except NotPacked:
            del self.tables[tables:]
            while len(self.numbers) > numbers:
                self.numbers.popitem()
            self._count = count
            self._waiting.clear()
            raise
        return added[0]

    def _numbered(self, values: Sequence[object], name: str) -> Sequence[int]:
        classes_found = dict.fromkeys(map(type, values))
        if len(classes_found) <= 1:
            return self._of_one_class(values, name) if values else []
        places: dict[type, list[int]] = {cls: [] for cls in classes_found}
        for place, value in enumerate(values):
            places[type(value)].append(place)
        numbers = np.empty(len(values), np.int64)
        for some in places.values():
            numbers[some] = self._of_one_class([values[place] for place in some], name)
        return list(numbers.tolist())

    def _of_one_class(self, values: Sequence[Any], name: str) -> Sequence[int]:
        if type(values[0]) in SCALARS or isinstance(values[0], (np.number, np.bool_)):
            return self._table(("values",), values, name)
        numbers, groups = self.numbers, defaultdict[Hashable, list[object]](list)
        for value in values:
            if id(value) not in numbers:
                numbers[id(value)] = -1
                groups[self._form_or_place(value)].append(value)
        for form, rows in groups.items():
            numbers.update(zip(map(id, rows), self._table(form, rows, name)))
        return list(map(numbers.__getitem__, map(id, values)))

    def _table(self, form: Any, rows: Sequence[Any], name: str) -> range:
        table: Table = {"kind": form[0], "count": len(rows)}
        self.tables.append(table)
        self._held.append(rows)
        self._waiting.append(lambda: table.update(getattr(self, f"_{form[0]}")(rows, name, *form[1:])))
        self._count += len(rows)
        return range(self._count - len(rows), self._count)

    # The form of a value: a kind of table, and what all its rows share

    def _form_or_place(self, value: Any) -> tuple[Any, ...]:
        if self._outside(value) is not None:
            return ("named",)
        form = self._form(value)
        if value is self.bare and form[0] == "record":
            return *form[:2], (), form[3]
        if form[0] != "arrays" or (base := self._base(value)) is None:
            return form
        self._base_of[id(value)] = base
        return ("view",)

    def _base(self, array: object) -> object:
        if (parent := views.parent(array)) is not None and self._outside(parent) is not None:
            return parent
        return None if self._bases is None else self._bases.add(array)

    def _form(self, value: Any) -> tuple[Any, ...]:
        if (cls := type(value)) not in self._forms:
            self._forms[cls] = self._former(value, cls)
        return self._forms[cls](value)

    def _former(self, value: object, cls: type) -> Callable[[Any], tuple[Any, ...]]:
        if leaves.is_array(value):
            return _form_of_ndarray if cls is np.ndarray else _form_of_tensor
        if leaf := leaves.leaf_of(value):
            return lambda _: ("leaves", leaf.name)
        if cls in (list, Rows, tuple, set, frozenset):
            return lambda _: ("record", list if cls is Rows else cls, (), None)
        if isinstance(value, classes.CODE):
            return _form_of_code
        if cls not in classes.BASES.values() and not isinstance(value, dict) and self._can_store(value):
            return lambda _: ("values",)
        if issubclass(cls, weakref.ref):
            return self._form_of_weak
        if cls in counters.SEQUENCE_ITERATORS:
            return lambda _: ("rest",)
        if cls.__module__ in ("builtins", "itertools") and counters.is_iterator(value):
            raise NotPacked(Why.DATA, value)
        if not classes.can_build(cls):
            is_resource = classes.belongs_to_launch(cls, is_users=classes.is_users(cls)) or cls is np.memmap
            raise NotPacked(Why.RESOURCE if is_resource else Why.DATA, value)
        return _form_of_record

    def _form_of_weak(self, reference: Any) -> tuple[Any, ...]:
        """One to anything else is taken for a part of a cache."""
        if (target := reference()) is None or self._outside(target) is None:
            raise NotPacked(Why.RESOURCE, reference)
        if type(reference) not in (weakref.ref, weakref.KeyedRef):
            raise NotPacked(Why.DATA, reference)
        return ("weak",)

    # The tables

    def _values(self, rows: Sequence[Any], name: str) -> Table:
        if isinstance(rows[0], (np.number, np.bool_)) and len(rows) >= _MANY:
            return {"scalars": np.array(rows)}
        if rows[0] is None:
            return {"same": None}
        # As the value of its name, a text that is a secret is left out.
        return {"same": {name: rows[0]}} if len(rows) == 1 else {"values": {name: _column(rows)}}

    def _named(self, rows: Sequence[object], name: str) -> Table:
        return {"names": dict.fromkeys(map(self._outside, rows))}  # keys are never taken for secrets

    def _code(self, rows: Sequence[Any], name: str) -> Table:
        for row in rows:
            found = classes.find_code(classes.code_name(row))
            if found is not row and getattr(found, "__name__", "") != "<lambda>":
                raise NotPacked(Why.CODE, row)
        return {"names": list(map(classes.code_name, rows))}

    def _leaves(self, rows: Sequence[object], name: str, leaf: str) -> Table:
        parts = list(map(leaves.named(leaf).take_apart, rows))
        if not self._can_store(parts):
            raise NotPacked(Why.DATA, rows[0])
        return {"leaf": leaf, "parts": parts}

    def _arrays(self, rows: Sequence[Any], name: str, role: str, is_plain: bool, *_: object) -> Table:
        values = [row.detach() for row in rows] if role else list(rows)
        if not self._can_store(values[0]):
            raise NotPacked(Why.DATA, rows[0])
        is_rows = is_plain and len(rows) >= _MANY and 0 < values[0].nbytes < PIECE
        table: Table = {"role": role, "values": Rows(values) if is_rows else values}
        if fields := list(tensor_fields.added(rows[0])):
            table["fields"] = self._columns(list(map(tensor_fields.added, rows)), fields, "")
        return table

    def _objects(self, rows: Sequence[Any], name: str, shape: tuple[int, ...]) -> Table:
        """NumPy's arrays of any objects."""
        return {"shape": list(shape), **self._items([list(row.flat) for row in rows], name)}

    def _view(self, rows: Sequence[Any], name: str) -> Table:
        bases = (self._base_of[id(row)] for row in rows)
        return self._items([[base, *views.place(base, row)] for base, row in zip(bases, rows)], "")

    def _weak(self, rows: Sequence[Any], name: str) -> Table:
        return self._items([[row()] for row in rows], "")

    def _method(self, rows: Sequence[Any], name: str) -> Table:
        return self._items([[row.__self__, row.__name__] for row in rows], "")

    def _partial(self, rows: Sequence[Any], name: str) -> Table:
        return self._items([[row.func, row.args, tuple(row.keywords.items())] for row in rows], "")

    def _rest(self, rows: Sequence[Any], name: str) -> Table:
        """Iterators over a sequence, as the items that they have left."""
        return self._items([list(copy.copy(row)) for row in rows], name)

    def _items(self, rows: Sequence[Any], name: str) -> Table:
        items = rows[0] if len(rows) == 1 and type(rows[0]) is list else list(itertools.chain.from_iterable(rows))
        return {"lengths": _column(list(map(len, rows))), "items": _column(self._numbered(items, name))}

    def _columns(self, rows: Sequence[Any], names: Sequence[str], outer: str) -> dict[str, object]:
        return {
            name: _column(self._numbered([row[name] for row in rows], secrets.name_inside(outer, name)))
            for name in names
        }

    def _record(self, rows: Sequence[Any], name: str, cls: type, fields: tuple[str, ...], keys: Any) -> Table:
        base = classes.base_of(cls)
        table: Table = {"base": base.__name__, "class": None if cls is base else classes.code_name(cls)}
        if keys is not None:
            table["columns"] = self._columns([dict(items_of(row)) for row in rows], keys, name)
        elif issubclass(base, dict):
            table["keys"] = _column(self._numbered([key for row in rows for key, _ in items_of(row)], ""))
            table |= self._items([[item for _, item in items_of(row)] for row in rows], secrets.name_inside(name, 0))
        elif base in (set, frozenset):
            table |= self._items([_in_order(base.__iter__(row)) for row in rows], name)
        elif base in (list, tuple, deque):
            table |= self._items(rows if cls is base else [list(base.__iter__(row)) for row in rows], name)
        if base in (deque, defaultdict):
            options = [row.maxlen if base is deque else row.default_factory for row in rows]
            table["option"] = _column(self._numbered(options, ""))
        if fields:
            attributes = list(map(objects.attributes_of, rows))
            _refuse_secrets(rows[0], attributes[0])
            table["fields"] = self._columns(attributes, fields, "")
        return table


def _refuse_secrets(owner: object, attributes: dict[str, Any]) -> None:
    """An object with a credential is the launch's. It could not be built whole."""
    texts = [(name, value) for name, value in attributes.items() if type(value) is str]
    if any(secrets.is_secret(name, text, secrets.known(), listed=True) for name, text in texts):
        raise NotPacked(Why.RESOURCE, owner)


def _form_of_record(value: Any) -> tuple[Any, ...]:
    keys = None
    if isinstance(value, dict) and dict.__len__(value) <= _KEYS:
        keys = tuple([key for key, _ in items_of(value)])
        keys = keys if {str}.issuperset(map(type, keys)) else None
    return "record", type(value), () if type(value) is dict else tuple(objects.attributes_of(value)), keys


def _form_of_code(value: Any) -> tuple[Any, ...]:
    if type(value) is functools.partial:
        return ("partial",)
    owner = getattr(value, "__self__", None) if isinstance(value, (types.MethodType, types.BuiltinMethodType)) else None
    return ("code",) if owner is None or isinstance(owner, types.ModuleType) else ("method",)


def _form_of_ndarray(value: Any) -> tuple[Any, ...]:
    if leaf := leaves.leaf_of(value):
        return "leaves", leaf.name
    if value.dtype.kind == "O":
        return "objects", value.shape
    return "arrays", "", value.flags.c_contiguous, value.dtype, value.shape


def _form_of_tensor(value: Any) -> tuple[Any, ...]:
    role = ("leaf" if value.is_leaf else "result") if value.requires_grad else ""
    if type(value).__name__ == "Parameter":
        role = "parameter" if value.requires_grad else "frozen parameter"
    is_dense = type(value).__name__ == "Tensor" and str(value.layout) == "torch.strided" and not value.is_nested
    form = (value.shape, layouts.offset_of(value)) if is_dense else None
    return (
        "arrays",
        role,
        is_dense and value.is_contiguous(),
        value.dtype,
        form,
        value.device,
        *tensor_fields.added(value),
    )
