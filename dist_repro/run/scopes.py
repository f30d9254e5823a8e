"""The script's running functions and its modules, as places that hold variables.

The functions are those on the call stack from where the `Run` was made down to the step, wherever their code is
installed.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, cast

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.process import bytecode, frame_variables, frames
from dist_repro.process.bytecode import Statement
from dist_repro.process.flow import Flow, Loop, flow_of

_MAIN = ("__main__", "__mp_main__")


def prefix_of(module: object) -> str:
    """What the labels of a module's variables begin with."""
    return "" if module in _MAIN else f"{module}:"


@dataclass(eq=False)
class Scope:
    """One running function, or a module's own code."""

    #: What the labels of its variables begin with, as in `train:best`.
    prefix: str
    flow: Flow
    #: The instruction that it is at, and the loops around that. Those around the `Run` itself are left out.
    offset: int
    loops: list[Loop]
    globals: dict[str, Any]
    #: Its frame, or else the variables that it had as its loop ended.
    source: FrameType | dict[str, object]

    @property
    def is_module(self) -> bool:
        return not self.flow.code.co_flags & inspect.CO_OPTIMIZED

    @property
    def is_generator(self) -> bool:
        return bool(self.flow.code.co_flags & inspect.CO_GENERATOR)

    @property
    def is_at_head(self) -> bool:
        """Whether its innermost loop is asking for an item, so that the targets still hold the one before."""
        return bool(self.loops) and self.flow.is_at_head(self.offset)

    def name_of(self, loop: Loop) -> str:
        return self.prefix + loop.name

    def read(self) -> Mapping[str, object]:
        if isinstance(self.source, dict):
            return self.source
        return self.source.f_locals if self.is_module else frame_variables.read(self.source)

    def visible(self) -> Mapping[str, object]:
        """Its own variables, and its module's."""
        return ChainMap(cast("dict[str, object]", self.read()), self.globals)

    def since(self, start: int) -> list[Statement]:
        """The statements from an offset up to the one that it is at."""
        return self.flow.between(start, self.flow.at(self.offset).start)

    def ends_its_round(self) -> bool:
        """Whether its innermost loop's body has no more code."""
        heads = [loop.span.start for loop in self.loops[-1:]]
        rest = self.flow.reachable(self.flow.at(self.offset).successors, until=heads)
        return bool(heads) and not any(statement.chains for statement in rest)

    def write(self, values: Mapping[str, object]) -> None:
        if values and not isinstance(self.source, dict):
            frame_variables.write(self.source, values)


def innermost_loop(scopes: Iterable[Scope]) -> str:
    """The name of the innermost loop, or of the innermost function if there is none."""
    found = list(scopes)
    return next((scope.name_of(scope.loops[-1]) for scope in reversed(found) if scope.loops), "")


@functools.lru_cache(1024)
def _earlier_calls(flow: Flow, offset: int, callee: str) -> int:
    here = flow.at(offset)
    earlier = [one for one in flow.between(0, here.start) if callee in one.mentions]
    return sum(here in flow.reachable([one.start]) for one in earlier)


def call_site(scopes: Sequence[Scope]) -> str:
    """From where the function with the innermost loop was called. It has no line numbers, since edits move those."""
    depth = max((index for index, scope in enumerate(scopes) if scope.loops), default=0)
    calls = zip(scopes[:depth], scopes[1:])
    return " ".join(f"{one.prefix}{_earlier_calls(one.flow, one.offset, to.flow.code.co_name)}" for one, to in calls)


class Stack:
    """Make it where the `Run` is made."""

    def __init__(self) -> None:
        self._makers = {(id(frame), frame.f_code) for frame, _ in frames.running()}
        self._outer_loops = frames.open_loops(frames.stack())

    def resumed_here(self) -> None:
        """A loop around `resume`, such as one that tries again after an error, is not training's."""
        self._outer_loops |= frames.open_loops(frames.stack())

    def has_made_the_run(self, scope: Scope) -> bool:
        return (id(scope.source), scope.flow.code) in self._makers

    def scopes(self, *, raised: bool = False) -> list[Scope]:
        """Outermost first. With `raised`, functions stand where the exception that is being handled has left them."""
        running = list(frames.running())
        if raised:
            unwound = list(frames.unwound())
            left = {frame for frame, _ in unwound}
            running = [*reversed(unwound), *(one for one in running if one[0] not in left)]
        chosen = []
        for frame, offset in running:
            if not objects.is_machinery(frame.f_globals):
                chosen.append((frame, offset))
            if (id(frame), frame.f_code) in self._makers:
                break
        names = Counter[str]()
        return [self.scope(frame, offset, names) for frame, offset in reversed(chosen)]

    def scope(self, frame: FrameType, offset: int, names: Counter[str]) -> Scope:
        """`names` counts the functions further out, since several may have one name."""
        code, flow = frame.f_code, flow_of(frame.f_code)
        names[code.co_name] += 1
        prefix = code.co_name + (f"#{names[code.co_name]}:" if names[code.co_name] > 1 else ":")
        if not code.co_flags & inspect.CO_OPTIMIZED:
            prefix = prefix_of(frame.f_globals.get("__name__"))
        loops = [loop for loop in flow.open_loops(offset) if (code, loop.span.start) not in self._outer_loops]
        return Scope(prefix, flow, offset, loops, frame.f_globals, frame)


def helpers(namespace: Mapping[str, Any]) -> Iterator[ModuleType]:
    """The user's modules from which this one has imported something: those in its folder, or in its package."""
    file, package = namespace.get("__file__"), objects.package_of(namespace.get("__package__"))
    folder = os.path.dirname(os.path.abspath(file)) if isinstance(file, str) else None
    for value in list(namespace.values()):
        is_code = type(value) is FunctionType or isinstance(value, type)
        module = sys.modules.get(value.__module__) if is_code else value
        if type(module) is ModuleType and isinstance(other := vars(module).get("__file__"), str):
            root = objects.package_of(module.__name__)
            above = os.path.abspath(other).rpartition(os.sep + root)[0]
            is_users = root == package or (above == folder and not package)
            if is_users and not objects.is_machinery(vars(module)):
                yield module


def own_classes(values: Mapping[str, object], module: Mapping[str, object]) -> set[str]:
    """The variables that hold a class of this module, which any of its objects may write into without naming it.

    `self.history.append(loss)` does that. What a dataset writes there is taken for its cache.
    """
    found: dict[str, Any] = {name: one for name, one in values.items() if issubclass(type(one), type)}
    names = {name for name, cls in found.items() if cls.__module__ == module.get("__name__")}
    return names - {name for name in names if any("__getitem__" in vars(base) for base in found[name].__mro__)}


@dataclass
class Globals:
    """A module's variables."""

    values: dict[str, Any]
    #: Those that its functions use, and those that they may write into.
    used: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)

    def add_classes(self) -> None:
        names = own_classes(self.values, self.values)
        self.used |= names
        self.written |= names

    def add(self, code: CodeType) -> None:
        used = bytecode.globals_used(code)
        self.used |= used
        # Reading a function's flow takes time, and matters only for what is slow to compare.
        if any(isinstance(self.values.get(name), Sized) for name in used):
            self.written.update(name for inner in bytecode.nested(code) for name in flow_of(inner).written & used)


def modules_of(scopes: Iterable[Scope]) -> dict[str, Globals]:
    """By prefix, the modules of these functions, the script's own, and their helpers."""
    main = vars(sys.modules["__main__"])
    namespaces = [*(scope.globals for scope in scopes), *([] if objects.is_machinery(main) else [main])]
    namespaces += [vars(module) for namespace in namespaces for module in helpers(namespace)]
    found = {prefix_of(namespace.get("__name__")): Globals(namespace) for namespace in reversed(namespaces)}
    for module in found.values():
        module.add_classes()
        for function in classes.functions_in(module.values):
            if function.__globals__ is module.values:
                module.add(function.__code__)
    for scope in scopes:
        if not scope.is_module:
            found[prefix_of(scope.globals.get("__name__"))].add(scope.flow.code)
    return found
