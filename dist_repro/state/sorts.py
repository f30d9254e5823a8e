"""Sorts the values in variables and attributes by how they are saved, and tells which belong to the launch."""

from __future__ import annotations

import enum
import functools
import io
import queue
import sys
import threading
import traceback
import types
from collections import deque
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint import classes, leaves, packing, tensor_fields
from dist_repro.checkpoint.encoding import can_store
from dist_repro.data.reader import PassIterator, ResumableLoader
from dist_repro.process import counters
from dist_repro.rng import global_generators
from dist_repro.state import iterators, memoized, open_files, recipes, signatures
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
    #: It is stored as its parts, as a table of pandas is.
    LEAF = enum.auto()
    #: A function that keeps its results.
    MEMOIZED = enum.auto()
    ITERATOR = enum.auto()
    #: It is open for reading.
    FILE = enum.auto()
    #: Any other file, a logger, a progress bar or the like.
    LAUNCH = enum.auto()
    UNKNOWN = enum.auto()


#: What is followed of a dataset's attributes, and of those that may be its cache.
_SMALL = (Sort.VALUE, Sort.STATEFUL)
_OF_DATA = (*_SMALL, Sort.ARRAY, Sort.CONTAINER, Sort.LEAF, Sort.OBJECT)
_CONTAINERS = (dict, list, tuple, deque)


def _is_in_another_threads_reach(value: object) -> bool:
    """Whether a function that another thread is running has it in a variable, or in an attribute of one."""
    running = sys._current_frames()  # noqa: SLF001
    del running[threading.get_ident()]
    for frame, _ in (pair for top in running.values() for pair in traceback.walk_stack(top)):
        held = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
        if any(value is one or any(value is part for part in objects.attributes_of(one).values()) for one in held):
            return True
    return False


class Sorter:
    """`home` names the packages that are the user's although they have a version."""

    def __init__(self) -> None:
        self.home: set[str] = set()
        self._by_class: dict[type, Sort] = {}

    def is_users(self, cls: Any) -> bool:
        return classes.is_users(cls, self.home)

    def sort(self, value: object) -> Sort:
        cls = type(value)
        if cls not in self._by_class:
            self._by_class[cls] = self._sort(value, cls)
        found = self._by_class[cls]
        if found is Sort.FILE and not open_files.is_read(value):
            return Sort.LAUNCH
        if found is Sort.ITERATOR and not iterators.can_follow(value):
            return Sort.UNKNOWN if iterators.repeats_a_loader(value) else Sort.LAUNCH
        if found is Sort.OBJECT and isinstance(value, queue.Queue) and _is_in_another_threads_reach(value):
            return Sort.LAUNCH  # what it holds depends on timing
        return found

    def _sort(self, value: Any, cls: Any) -> Sort:
        package, inspectors = objects.package_of(cls.__module__), INSPECTORS.active()
        if cls in signatures.SCALARS or issubclass(cls, (np.generic, PurePath, set, frozenset, bytearray)):
            return Sort.VALUE
        if issubclass(cls, (np.memmap, PassIterator, ResumableLoader, types.ModuleType)) or package == "dist_repro":
            return Sort.LAUNCH
        if package == "unittest":  # a mock may pose as anything
            return Sort.LAUNCH
        if issubclass(cls, np.ndarray) or any(inspector.is_array(value) for inspector in inspectors):
            return Sort.ARRAY
        if issubclass(cls, classes.CODE) or classes.is_traced(cls):
            return Sort.CODE
        if cls is memoized.WRAPPER:
            return Sort.MEMOIZED
        if cls in leaves.TEXTS:
            return Sort.TEXT
        if issubclass(cls, io.IOBase):
            return Sort.FILE
        if global_generators.kind_of(value) or (hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")):
            return Sort.STATEFUL
        if any(inspector.is_module(value) or inspector.saves_itself(value) for inspector in inspectors):
            return Sort.STATEFUL
        if (leaf := leaves.leaf_of(value)) and (leaf.write or leaf.is_followed):
            return Sort.LEAF
        if (not issubclass(cls, _CONTAINERS) or cls.__module__ == "torch") and can_store(value):  # a dtype or a shape
            return Sort.VALUE
        if issubclass(cls, _CONTAINERS):
            return Sort.CONTAINER
        if package in iterators.PYTHONS and counters.is_iterator(value):
            return Sort.ITERATOR
        is_users = self.is_users(cls)
        if classes.belongs_to_launch(cls, is_users=is_users):
            return Sort.LAUNCH
        return Sort.OBJECT if is_users or (classes.base_of(cls) and package != "pandas") else Sort.UNKNOWN


def parts_of(value: Any, sort: Sort, sorter: Sorter) -> dict[Any, Any]:
    """By key, index or name, what a value holds. For a function, those are the variables that it closes over."""
    if sort is Sort.CONTAINER:
        return dict(packing.items_of(value) if isinstance(value, dict) else enumerate(value))
    if sort is Sort.ARRAY:
        inspectors = INSPECTORS.active() if getattr(value, "requires_grad", False) and value.is_leaf else ()
        return tensor_fields.of(value) | {name: one for each in inspectors for name, one in each.hooks(value).items()}
    if sort is Sort.OBJECT:
        if sorter.sort(value) is Sort.LAUNCH:
            return recipes.parts_of_loader(value) | recipes.added_to_loader(value)
        found = objects.followed_attributes(value)
        if any(inspector.is_part(value) for inspector in INSPECTORS.active()):  # a dataset or a sampler
            return _without_caches(value, found, sorter)
        return found
    if classes.is_traced(type(value)):
        return {"__wrapped__": classes.traced_code(value)}
    if isinstance(value, types.MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if not isinstance(value, (types.FunctionType, type)) or not sorter.is_users(value):
        return {}
    found = {name: item for name, item in vars(value).items() if name[-1:] != "_" and not hasattr(item, "__get__")}
    found = {name: item for name, item in found.items() if name not in objects.exempt_names(type, vars(value))}
    defaults = enumerate(getattr(value, "__defaults__", None) or ())
    found |= {f"default {index}": item for index, item in defaults if _has_state(item)}
    for name, cell in cells_of(value).items():
        with suppress(ValueError):  # it is empty
            found[name] = cell.cell_contents
    return found


def _without_caches(dataset: object, attributes: dict[str, Any], sorter: Sorter) -> dict[str, Any]:
    """A flag that fetching sets may say that a cache is full, and so stays out with it."""
    fetched = recipes.written_by_fetching(dataset.__class__)
    sorts = {name: sorter.sort(item) for name, item in attributes.items()}
    left_out = {name for name, sort in sorts.items() if sort not in (_SMALL if name in fetched else _OF_DATA)}
    if not left_out.isdisjoint(fetched):
        left_out |= {name for name in fetched if isinstance(attributes.get(name), (bool, str, PurePath))}
    return {name: item for name, item in attributes.items() if name not in left_out}


def _has_state(default: object) -> bool:
    return type(default) in (list, dict, set) or global_generators.kind_of(default) is not None


def cells_of(value: object) -> dict[str, Any]:
    if not isinstance(value, types.FunctionType):
        return {}
    return dict(zip(value.__code__.co_freevars, value.__closure__ or ()))
