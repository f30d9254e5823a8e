"""Sorts the values in a script's variables by how they are saved, and tells which belong to the launch."""

from __future__ import annotations

import argparse
import datetime
import decimal
import enum
import fractions
import functools
import io
import sys
import time
import types
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, Callable

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.data.reader import PassIterator, ResumableLoader
from dist_repro.errors import ReproError
from dist_repro.process import counters
from dist_repro.process.flow import flow_of
from dist_repro.rng import global_generators
from dist_repro.state import iterators, open_files, signatures
from dist_repro.state.inspection import INSPECTORS


class Sort(enum.Enum):
    #: A number, a text or the like.
    VALUE = enum.auto()
    ARRAY = enum.auto()
    CONTAINER = enum.auto()
    #: It could be an entry of `state`.
    STATEFUL = enum.auto()
    #: Its attributes are its state.
    OBJECT = enum.auto()
    #: A function, a class or an enum's member.
    CODE = enum.auto()
    #: A value that is stored as a text.
    TEXT = enum.auto()
    ITERATOR = enum.auto()
    #: It is open for reading.
    FILE = enum.auto()
    #: Any other file, a logger, a progress bar or the like.
    LAUNCH = enum.auto()
    UNKNOWN = enum.auto()


FROM_TEXT: dict[type, Callable[[str], object]] = {
    decimal.Decimal: decimal.Decimal,
    fractions.Fraction: fractions.Fraction,
    uuid.UUID: uuid.UUID,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.timedelta: lambda text: datetime.timedelta(microseconds=int(text)),
}
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, enum.Enum)
_CONTAINERS = (dict, list, tuple, deque)
#: A library's object with one of these methods holds a resource. So does any object with one of the first two.
_OF_RESOURCES = ("write", "flush", "close", "finish", "shutdown", "__exit__", "add_scalar", "log", "debug")
#: Their objects keep their state in variables of their own, which only `state` saves.
_OF_TENSORFLOW = ("keras", "tensorflow", "tf_keras")
#: The parts of Python whose objects hold data.
_OF_DATA = ("array", "collections")
#: Libraries that only show or report things.
_REPORTING = frozenset({"matplotlib", "mlflow", "tensorboard", "tensorboardX", "wandb"})

_CLOCKS = (time.time, time.time_ns, time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns)
#: What each read as the process began, or a little before that.
_BEGAN = [clock() - (60 * 10**9 if type(clock()) is int else 60) for clock in _CLOCKS]


def as_text(value: object) -> str:
    return str(value // datetime.timedelta.resolution if isinstance(value, datetime.timedelta) else value)


def is_clock_reading(value: object, *, timed: bool) -> bool:
    """`timed` says that the code sets it from a clock. If not, only a date is told: a sum may look like uptime."""
    if type(value) not in (int, float):
        return isinstance(value, (datetime.date, datetime.timedelta))
    clocks = zip(_BEGAN, _CLOCKS if timed else _CLOCKS[:2])
    return any(began <= value <= clock() for began, clock in clocks)  # type: ignore[operator]


def functions_in(namespace: Mapping[str, Any]) -> Iterator[types.FunctionType]:
    """The functions of a module or a class, and those of the module's own classes, without their decorators."""
    for value in list(namespace.values()):
        if isinstance(value, type) and value.__module__ == namespace.get("__name__"):
            yield from functions_in(vars(value))
        value = value.fget if type(value) is property else value
        value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        while type(value) is types.FunctionType:
            yield value
            value = vars(value).get("__wrapped__")


@functools.lru_cache(1024)
def timed_attributes(cls: Any) -> frozenset[str]:
    """The attributes that a class's methods set from a clock."""
    methods = (method for base in cls.__mro__[:-1] for method in functions_in(vars(base)))
    return frozenset(name for method in methods for name in flow_of(method.__code__).timed)


def code_name(value: Any) -> list[str]:
    """A module, and a path in it. Several lambdas share one, so theirs ends in their constants."""
    if isinstance(value, enum.Enum):
        module, name = code_name(type(value))
        return [module, f"{name}.{value.name}"]
    if isinstance(value, functools.partial):
        return code_name(value.func)
    name = value.__qualname__
    if name.endswith("<lambda>"):
        code = value.__code__
        name += repr([code.co_names, [one for one in code.co_consts if type(one) in signatures.SCALARS]])
    return [str(value.__module__).replace("__mp_main__", "__main__"), name]


def find_code(name: list[str]) -> Any:
    """What `code_name` has named, or None. Nothing is imported."""
    found: object = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, part, None)
    return found


class Sorter:
    """`home` names the packages that are the user's although they have a version."""

    def __init__(self) -> None:
        self.home: set[str] = set()
        self._by_class: dict[type, Sort] = {}

    def is_users(self, cls: Any) -> bool:
        """Whether a class or a function is the user's own."""
        package = objects.package_of(cls.__module__)
        return package in self.home or not objects.is_library(package, self.home)

    def can_build(self, cls: Any) -> bool:
        return cls in (types.SimpleNamespace, argparse.Namespace) or (
            self.is_users(cls) and cls.__new__ is object.__new__
        )

    def sort(self, value: object) -> Sort:
        cls = type(value)
        if cls not in self._by_class:
            self._by_class[cls] = self._sort(value, cls)
        found = self._by_class[cls]
        if found is Sort.FILE and not open_files.is_read(value):
            return Sort.LAUNCH
        if found is Sort.ITERATOR and not iterators.can_follow(value):
            return Sort.UNKNOWN if iterators.repeats_a_loader(value) else Sort.LAUNCH
        return Sort.LAUNCH if isinstance(value, np.memmap) else found

    def _sort(self, value: Any, cls: Any) -> Sort:
        package, inspectors = objects.package_of(cls.__module__), INSPECTORS.active()
        if cls in signatures.SCALARS or isinstance(value, (np.generic, PurePath, set, frozenset, bytearray)):
            return Sort.VALUE
        if isinstance(value, np.ndarray) or any(inspector.is_array(value) for inspector in inspectors):
            return Sort.ARRAY
        if isinstance(value, _CODE):
            return Sort.CODE
        if cls in FROM_TEXT:
            return Sort.TEXT
        if isinstance(value, io.IOBase):
            return Sort.FILE
        if isinstance(value, (PassIterator, ResumableLoader, types.ModuleType)) or package == "dist_repro":
            return Sort.LAUNCH
        if global_generators.kind_of(value) or (hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")):
            return Sort.STATEFUL
        with suppress(ReproError):
            if not isinstance(value, _CONTAINERS) or package == "torch":  # a dtype, a shape or a TensorFlow tensor
                Encoder().encode(value, "")
                return Sort.VALUE
        if isinstance(value, _CONTAINERS):
            return Sort.CONTAINER
        if cls in (types.SimpleNamespace, argparse.Namespace) or any(one.is_part(value) for one in inspectors):
            return Sort.OBJECT
        if package in iterators.PYTHONS and counters.is_iterator(value):
            return Sort.ITERATOR
        if any(objects.package_of(base.__module__) in _OF_TENSORFLOW for base in cls.__mro__):
            return Sort.LAUNCH
        is_users = self.is_users(cls)
        is_environment = hasattr(cls, "step") and hasattr(cls, "reset")  # it can be closed, and is training's
        if any(hasattr(cls, name) for name in (_OF_RESOURCES[:2] if is_users or is_environment else _OF_RESOURCES)):
            return Sort.LAUNCH
        is_pythons = objects.is_standard(package) and package not in _OF_DATA
        if not is_users and (is_pythons or package in objects.MACHINERY | _REPORTING):
            return Sort.LAUNCH
        is_plain = cls.__new__ is object.__new__ and "__dict__" in dir(cls) and package != "pandas"
        return Sort.OBJECT if is_users or is_plain else Sort.UNKNOWN
