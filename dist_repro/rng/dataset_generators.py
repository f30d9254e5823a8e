"""Finds the generators that a dataset, sampler or transform holds for itself.

A generator's key depends on the path by which it is found, so the order of the search is frozen.

The search follows attributes, containers, closures and partials. It also follows the globals that the user's functions
use, such as `helpers.rng`, wherever that code is installed. To stay fast, it skips the globals of Python itself and of
large libraries such as torch, and the plain data that the limits below describe.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from dist_repro import objects
from dist_repro.rng import derivations, global_generators
from dist_repro.rng.generator_types import Kind

#: A longer container is taken for plain data if its first `_SAMPLE` items hold no generator.
#: Walking millions of records would be slow, and would copy their pages into every forked worker.
_LONG = 1024
_SAMPLE = 64
#: Once so many values in a container have proved to be plain data, so are its other items of the same types.
_ENOUGH = 2048
#: The most functions of other versioned packages whose globals are followed, the nearest first.
_MAX_FUNCTIONS = 500

_OF_BUILT_IN_TYPES = (GetSetDescriptorType, MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType)
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, np.generic, ModuleType, *_OF_BUILT_IN_TYPES)
#: The classes of these modules hold no generator, and `torch.Tensor` has hundreds of members to search.
_PLAIN_CLASSES = ("builtins", "torch")
_SEQUENCES = (list, tuple, deque)

Children = Iterable[tuple[str, object]]


class HeldGenerator(NamedTuple):
    #: How it is reached. Keys depend on this, so one generator more does not shift the others.
    path: str
    kind: Kind
    generator: object


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _is_searched(module_name: object) -> bool:
    """A script's module-level generator counts as held. A large library's globals would reach everything."""
    return not objects.is_known_library(objects.package_of(module_name))


def _is_global(value: Any) -> bool:
    """Whether it is Python's or NumPy's global generator, or one of their functions."""
    owner = value.__self__ if type(value) in (BuiltinMethodType, MethodType) else value
    return owner is random._inst or owner is np.random.mtrand._rand  # type: ignore[attr-defined,unused-ignore]


def _members(namespace: dict[str, Any], names: list[str], entered: set[ModuleType]) -> Children:
    """Code lists the names of globals and of attributes together, so `helpers.augment` is two of its names."""
    for name in filter(namespace.__contains__, names):
        value = namespace[name]
        if not issubclass(type(value), ModuleType):
            yield f".{name}", value
        elif type(value) is ModuleType and value not in entered and _is_searched(value.__name__):
            entered.add(value)
            yield from ((f".{name}{path}", item) for path, item in _members(vars(value), names, entered))


def _function_children(function: FunctionType) -> Children:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # an empty cell
            yield f".{name}", cell.cell_contents
    yield ".defaults", function.__defaults__
    yield ".kwdefaults", function.__kwdefaults__


def _without_leaves(children: Children) -> Children:
    return ((step, child) for step, child in children if not issubclass(type(child), _LEAVES))


def _items(container: Any) -> Children:
    if isinstance(container, dict):
        for index, (name, item) in enumerate(dict.items(container)):
            yield (f"[{name!r}]" if type(name) in (str, int) else f"[{index}]"), item
    else:
        base = next(base for base in _SEQUENCES if isinstance(container, base))
        for index, item in enumerate(base.__iter__(container)):
            yield f"[{index}]", item


class _Search:
    def __init__(self) -> None:
        self._types = tuple(kind.type for kind in global_generators.all_kinds())
        self._sampled: set[int] = set()
        #: The packages that the datasets come from.
        self._home: set[str] = set()
        self._functions_left = _MAX_FUNCTIONS
        self._plain_classes: dict[type, bool] = {}

    def below(self, roots: Children) -> Iterator[HeldGenerator]:
        for node in objects.walk(_without_leaves(roots), self._followed):
            is_generator = node.is_first and issubclass(type(node.value), self._types)
            if is_generator and (kind := global_generators.kind_of(node.value)):
                yield HeldGenerator(node.path, kind, node.value)

    def _followed(self, node: objects.Node[str]) -> Children:
        return () if issubclass(type(node.value), self._types) else _without_leaves(self._children(node.value))

    def _children(self, value: Any) -> Children:
        cls = type(value)
        if cls.__module__ == "unittest.mock":
            return
        if cls is FunctionType:
            yield from _function_children(value)
            yield from self._globals(value)
        elif cls is MethodType:
            yield from ((".self", value.__self__), (".func", value.__func__))
        elif cls is BuiltinMethodType:
            yield ".self", value.__self__
        elif cls in (staticmethod, classmethod):
            yield "", value.__func__
        elif cls is property:
            yield "", value.fget
        elif issubclass(cls, functools.partial):
            yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
        elif issubclass(cls, type):
            exempt = objects.exempt_names(value, {})
            members = {name: member for base in value.__mro__[::-1] for name, member in vars(base).items()}
            yield from ((f".{name}", member) for name, member in members.items() if name not in exempt)
        else:
            if issubclass(cls, (dict, *_SEQUENCES)) and not self._plain_data(value):
                yield from self._candidates(value)
            yield from ((f".{name}", item) for name, item in objects.followed_attributes(value).items())
            if any("__getitem__" in vars(base) or "__iter__" in vars(base) for base in cls.__mro__):
                self._home.add(objects.package_of(cls.__module__))
            if cls.__module__ not in _PLAIN_CLASSES:
                yield ".class", cls

    def _globals(self, function: FunctionType) -> Children:
        module = function.__globals__.get("__name__")
        if not _is_searched(module):
            return ()
        found = _members(function.__globals__, list(dict.fromkeys(_global_names(function.__code__))), set())
        if not objects.is_library(objects.package_of(module), self._home):
            return found
        self._functions_left -= 1
        return [(step, item) for step, item in found if not _is_global(item)] if self._functions_left >= 0 else ()

    def _candidates(self, container: object) -> Children:
        """A container's items without the plain data, of which a nested index may hold millions."""
        seen, plain_types = 0, set()
        for step, item in _items(container):
            if seen >= _ENOUGH and type(item) in plain_types:
                continue
            if count := self._count_plain(item, _ENOUGH, depth=8):
                seen += count
                plain_types.add(type(item))
            else:
                yield step, item

    def _count_plain(self, value: Any, limit: int, depth: int) -> int:
        """How many values were looked at to find that it holds only numbers, text and arrays. 0 if it may not."""
        cls = type(value)
        if issubclass(cls, _LEAVES):
            return 1
        if cls in (dict, list, tuple, defaultdict):
            items = value.values() if isinstance(value, dict) else value
        elif self._is_record_class(cls):
            items = [*objects.attributes_of(value).values(), *(value if isinstance(value, tuple) else ())]
        else:
            return 0
        total, plain_types = 1, set()
        for item in items:
            if total < limit or type(item) not in plain_types:
                count = self._count_plain(item, limit - total, depth - 1) if depth else 0
                if not count:
                    return 0
                total += count
                plain_types.add(type(item))
            elif len(items) > _LONG:
                break
        return total

    def _is_record_class(self, cls: type) -> bool:
        """A dataclass or named tuple that describes a sample, and whose methods reach no generator."""
        if cls not in self._plain_classes:
            self._plain_classes[cls] = False
            is_record = hasattr(cls, "_fields") or (dataclasses.is_dataclass(cls) and "__call__" not in dir(cls))
            self._plain_classes[cls] = is_record and next(self.below([("", cls)]), None) is None
        return self._plain_classes[cls]

    def _plain_data(self, container: object) -> bool:
        if next(itertools.islice(_items(container), _LONG, None), None) is None:
            return False
        if id(container) in self._sampled:  # its items point back at it
            return True
        self._sampled.add(id(container))
        try:
            return next(self.below(itertools.islice(_items(container), _SAMPLE)), None) is None
        finally:
            self._sampled.discard(id(container))


def find(**roots: object) -> list[HeldGenerator]:
    """Every generator that the roots reach, once each, under its shortest path."""
    return list(_Search().below(roots.items()))


def rekey(found: Iterable[HeldGenerator], stream: bytes) -> None:
    """Put the host's global generators and the owned ones on a stream."""
    global_generators.rekey(stream, global_generators.HOST)
    for path, kind, generator in found:
        kind.rekey(generator, derivations.held_generator(stream, path))


class preserved:
    """Undo `rekey`, and all draws after it, on exit. It is a class because every batch pays for entering it."""

    def __init__(self, found: list[HeldGenerator]) -> None:
        self._found = found

    def __enter__(self) -> None:
        self._outer = global_generators.capture(global_generators.HOST)
        self._states = [kind.get(generator) for _, kind, generator in self._found]

    def __exit__(self, *exception: object) -> None:
        for (_, kind, generator), state in zip(self._found, self._states):
            kind.set(generator, state)
        global_generators.restore(self._outer)
