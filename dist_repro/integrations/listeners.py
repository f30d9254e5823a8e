"""Reads the code of a trainer's listeners: its callbacks, and whatever else has hooks."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from dist_repro import objects

#: The trainers, and the libraries that are built on them.
_TRAINERS = ("lightning_fabric", "peft", "torchmetrics", "transformers", "trl")


def is_users(cls: type) -> bool:
    package = objects.package_of(cls.__module__)
    return package not in _TRAINERS and package != "dist_repro" and not objects.is_known_library(package)


def overrides(listener: object, hook: str) -> bool:
    """Whether the user has written this hook."""
    in_class = any(hook in vars(cls) for cls in type(listener).__mro__ if is_users(cls))
    return in_class or hook in vars(listener)


def _code_of(function: object) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None


def _names(instruction: dis.Instruction) -> tuple[object, ...]:
    """From Python 3.13 on, one instruction may load two variables."""
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


def reads(listener: object, hook: str, name: str) -> bool:
    """Whether a hook of the user's may read its argument of this name, which it may have renamed."""
    if not overrides(listener, hook):
        return False
    code = _code_of(getattr(listener, hook))
    if code is None or name in code.co_cellvars:
        return True
    if name not in code.co_varnames[: code.co_argcount]:
        base = next(cls for cls in type(listener).__mro__ if hook in vars(cls) and not is_users(cls))
        place = list(inspect.signature(vars(base)[hook]).parameters).index(name)
        name = code.co_varnames[min(place, code.co_argcount)]
    loads = (one for one in dis.get_instructions(code) if "LOAD_FAST" in one.opname)
    return name in code.co_cellvars or any(name in _names(one) for one in loads)


def _assignments(cls: type) -> Iterator[tuple[str, object, str]]:
    """For each `owner.attribute = ...` in a class's own methods: the method, the owner's name and the attribute."""
    for method, function in vars(cls).items():
        instructions = list(dis.get_instructions(code)) if (code := _code_of(function)) else []
        instructions = [one for one in instructions if one.opname != "EXTENDED_ARG"]
        for before, one in zip(instructions, instructions[1:]):
            if one.opname == "STORE_ATTR":
                yield method, _names(before)[-1], one.argval


@functools.cache
def _own_attributes(cls: type) -> frozenset[str]:
    return frozenset(attribute for _, owner, attribute in _assignments(cls) if owner == "self")


def attributes_of_libraries(cls: type) -> frozenset[str]:
    """The attributes that an object of this class gets from those of its bases that are not the user's."""
    return frozenset().union(*(_own_attributes(base) for base in cls.__mro__ if not is_users(base)))


def methods_that_set(listener: object, flag: str) -> set[str]:
    """The user's methods that assign to an attribute of this name, on whatever object."""
    classes = filter(is_users, type(listener).__mro__)
    return {method for cls in classes for method, _, attribute in _assignments(cls) if attribute == flag}
