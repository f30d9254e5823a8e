"""Objects of Python, NumPy and pandas that keep their state out of sight. Each is stored as a few plain parts."""

from __future__ import annotations

import array
import ast
import ctypes
import datetime
import decimal
import fractions
import importlib
import itertools
import logging
import re
import sys
import threading
import types
import uuid
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Protocol

import numpy as np

from dist_repro import objects
from dist_repro.frameworks import Slot, is_instance
from dist_repro.rng import global_generators


class Leaf(NamedTuple):
    name: str
    take_apart: Callable[[Any], object]
    build: Callable[[Any], object]
    #: Gives the first object the state of the second. None if such objects never change.
    write: Callable[[Any, Any], object] | None = None
    #: Whether traced code may hold on to such an object, so that it is written into rather than replaced.
    is_captured: bool = False
    #: Whether one that never changes is followed all the same, since training may replace it.
    is_followed: bool = False


class Leaves(Protocol):
    """A framework's own."""

    @property
    def ALL(self) -> Sequence[Leaf]: ...

    def leaf_of(self, cls: type) -> Leaf | None: ...


LEAVES = Slot[Leaves]()


def _as_text(cls: type, build: Callable[[str], object]) -> Leaf:
    return Leaf(cls.__name__, str, build)


def _bit_generator(state: Any, seeds: Any = None) -> Any:
    cls = getattr(np.random, state["bit_generator"])
    if not issubclass(cls, np.random.BitGenerator):
        raise TypeError(f"{cls} is no bit generator")
    made = cls(np.random.SeedSequence(**seeds) if seeds else 0)
    made.state = state
    return made


def seeds_of(generator: Any) -> Any:
    """The `SeedSequence` from which a NumPy generator spawns others, if it has one."""
    return getattr(getattr(generator, "bit_generator", None), "_seed_seq", None)


def _of_generator(generator: Any) -> object:
    kind, seeds = global_generators.kind_of(generator), seeds_of(generator)
    assert kind is not None
    return [kind.name, kind.pack(kind.get(generator)), str(getattr(generator, "device", "")), seeds and seeds.state]


def _generator(parts: Any) -> object:
    name, packed, device, seeds = parts
    kind = next(kind for kind in global_generators.all_kinds() if kind.name == name)
    state = kind.unpack(packed)
    made = kind.type(_bit_generator(state, seeds)) if isinstance(state, dict) else kind.type(device or 0)
    kind.set(made, state)
    return made


def _of_column(column: Any) -> object:
    is_plain = isinstance(column.dtype, np.dtype) and not column.dtype.hasobject
    categories = [column.dtype.categories.tolist(), column.dtype.ordered] if str(column.dtype) == "category" else None
    values = column.to_numpy() if is_plain else [None if one is _pandas().NA else one for one in column.tolist()]
    return [values, str(column.dtype), categories]


def _column(parts: Any) -> Any:
    values, dtype, categories = parts
    return _pandas().Series(values, dtype=_pandas().CategoricalDtype(*categories) if categories else dtype)


def _pandas() -> Any:
    return importlib.import_module("pandas")


def _of_index(index: Any) -> object:
    return [list(index.names), [_of_column(index.get_level_values(level)) for level in range(index.nlevels)]]


def _index(parts: Any) -> object:
    names, levels = parts[0], list(map(_column, parts[1]))
    if len(levels) > 1:
        return _pandas().MultiIndex.from_arrays(levels, names=names)
    return _pandas().Index(levels[0], dtype=levels[0].dtype, name=names[0])


def _of_table(table: Any) -> object:
    if table.ndim == 1:
        return [_of_index(table.index), table.name, _of_column(table)]
    return [_of_index(table.index), _of_index(table.columns), [_of_column(column) for _, column in table.items()]]


def _series(parts: Any) -> object:
    made: Any = _column(parts[2])
    made.index, made.name = _index(parts[0]), parts[1]
    return made


def _frame(parts: Any) -> object:
    index: Any = _index(parts[0])
    made = _pandas().DataFrame(dict(enumerate(map(_column, parts[2]))), index=range(len(index)))
    made.index, made.columns = index, _index(parts[1])
    return made


def _initialize(target: Any, source: object) -> None:
    type(target).__init__(target, source)


def _fill(target: Any, source: Any) -> None:
    target[:] = source


def _of_records(records: Any) -> object:
    """A structured array as its bytes."""
    flat = np.ascontiguousarray(records).reshape(-1)
    return [np.lib.format.dtype_to_descr(records.dtype), list(records.shape), flat.view(np.uint8)]


def _numbers_in(shared: Any) -> Any:
    """The memory of a `multiprocessing.Value` or `Array`, with or without a lock."""
    memory = shared.get_obj() if hasattr(shared, "get_obj") else shared
    return np.ctypeslib.as_array(memory)


def _shared(parts: Any) -> object:
    numbers, has_lock = parts
    sharedctypes = importlib.import_module("multiprocessing.sharedctypes")
    made = sharedctypes.copy(np.ctypeslib.as_ctypes(np.array(numbers)))
    return sharedctypes.synchronized(made) if has_lock else made


def _holds_numbers(cls: Any) -> bool:
    if issubclass(cls, ctypes.Array):
        return _holds_numbers(cls._type_)
    if cls.__module__ == "multiprocessing.sharedctypes":
        return cls.__name__ in ("Synchronized", "SynchronizedArray")
    return cls.__module__ == "ctypes" and getattr(cls, "_type_", None) in tuple("?bBhHiIlLqQfd")


def _of_ufunc(function: Any) -> object:
    """Only NumPy's own can be found again. No checkpoint takes the parts of any other."""
    name = function.__name__
    return name if _UFUNCS.get(name) is function else [name, object()]


def _limits(parts: Any) -> object:
    torch = sys.modules["torch"]
    return (torch.finfo if parts[0] == "finfo" else torch.iinfo)(getattr(torch, parts[1]))


_UFUNCS = {one.__name__: one for one in vars(np).values() if type(one) is np.ufunc}
GENERATOR = Leaf("generator", _of_generator, _generator)
RECORDS = Leaf("records", _of_records, lambda p: p[2].view(np.lib.format.descr_to_dtype(p[0])).reshape(p[1]), _fill)
_BITS = Leaf("BitGenerator", lambda bits: bits.state, _bit_generator, lambda to, of: setattr(to, "state", of.state))
_DTYPE = Leaf("dtype", np.lib.format.dtype_to_descr, np.lib.format.descr_to_dtype)
SHARED = Leaf(
    "shared numbers",
    lambda shared: [_numbers_in(shared).copy(), hasattr(shared, "get_obj")],
    _shared,
    lambda to, of: np.copyto(_numbers_in(to), _numbers_in(of)),
)
_LIMITS = Leaf("limits", lambda limits: [type(limits).__name__, limits.dtype], _limits, is_followed=True)
_TABLES = [Leaf("Series", _of_table, _series, _initialize), Leaf("DataFrame", _of_table, _frame, _initialize)]
#: Values that are stored as one text.
TEXTS: dict[type, Leaf] = {
    **{cls: _as_text(cls, cls) for cls in (decimal.Decimal, fractions.Fraction, uuid.UUID)},
    **{cls: _as_text(cls, cls.fromisoformat) for cls in (datetime.date, datetime.datetime)},
    datetime.timedelta: Leaf(
        "timedelta", lambda span: str(span // span.resolution), lambda text: datetime.timedelta(microseconds=int(text))
    ),
}
_BY_CLASS: dict[type, Leaf] = {
    **TEXTS,
    type(...): Leaf("ellipsis", lambda _: None, lambda _: ...),
    itertools.count: Leaf("count", lambda one: ast.literal_eval(f"[{repr(one)[6:-1]}]"), lambda p: itertools.count(*p)),
    slice: Leaf("slice", lambda one: [one.start, one.stop, one.step], lambda parts: slice(*parts)),
    re.Pattern: Leaf("pattern", lambda one: [one.pattern, one.flags], lambda parts: re.compile(*parts)),
    types.ModuleType: Leaf("module", lambda one: one.__name__, sys.modules.__getitem__),
    np.ufunc: Leaf("ufunc", _of_ufunc, lambda name: _UFUNCS[name]),
    logging.Logger: Leaf("logger", lambda one: one.name, logging.getLogger),
    type(threading.Lock()): Leaf("lock", lambda _: None, lambda _: threading.Lock()),
    array.array: Leaf("array", lambda one: [one.typecode, one.tobytes()], lambda parts: array.array(*parts), _fill),
    np.random.SeedSequence: Leaf(
        "SeedSequence",
        lambda seeds: seeds.state,
        lambda state: np.random.SeedSequence(**state),
        lambda target, source: np.random.SeedSequence.__init__(target, **source.state),
    ),
}
_BY_NAME = {
    leaf.name: leaf for leaf in (*_BY_CLASS.values(), GENERATOR, RECORDS, _BITS, _DTYPE, SHARED, _LIMITS, *_TABLES)
}


def named(name: str) -> Leaf:
    if name in _BY_NAME:
        return _BY_NAME[name]
    return {leaf.name: leaf for leaf in LEAVES.of("tensorflow").ALL}[name]


def leaf_of(value: object) -> Leaf | None:
    """How to store it, if it is one of these."""
    if type(value) is np.ndarray:
        return RECORDS if value.dtype.kind == "V" and not value.dtype.hasobject else None
    return _of_class(type(value))


@objects.remembered
def _of_class(cls: type) -> Leaf | None:
    if any(cls is kind.type for kind in global_generators.all_kinds()):
        return GENERATOR
    if cls.__module__.startswith("pandas"):
        return next((leaf for leaf in _TABLES if leaf.name == cls.__name__), None)
    if issubclass(cls, (np.random.BitGenerator, np.dtype)):
        return _DTYPE if issubclass(cls, np.dtype) else _BITS
    if cls.__module__ == "torch" and cls.__name__ in ("finfo", "iinfo"):
        return _LIMITS
    if _holds_numbers(cls):
        return SHARED
    return _BY_CLASS.get(cls) or next(filter(None, (one.leaf_of(cls) for one in LEAVES.active())), None)


def is_in_shared_memory(value: object) -> bool:
    """Whether it is a `multiprocessing.Value` or `Array`. Without a lock, one has the class of any `ctypes` number."""
    return leaf_of(value) is SHARED and (hasattr(value, "get_obj") or hasattr(value, "_wrapper"))


def is_array(value: object) -> bool:
    return type(value) is np.ndarray or is_instance(value, "torch", "Tensor")
