"""Puts our code in the place of an object's methods for a while, without changing its class."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Callable

from dist_repro.integrations.private import need


class Shadow(functools.partial):  # type: ignore[type-arg]
    """A function of ours among an object's attributes. It is no state of that object."""


@contextmanager
def shadowed(owner: object, /, **values: object) -> Iterator[None]:
    """Give an object these attributes. They come before the methods of all its classes."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)


def wrapped(owner: object, /, **wrappers: Callable[..., Any]) -> AbstractContextManager[None]:
    """Have each method call `wrapper(stock, ...)` instead, where `stock` is the method as it was."""
    return shadowed(owner, **{name: Shadow(wrapper, need(owner, name)) for name, wrapper in wrappers.items()})


def nothing(*_: object, **__: object) -> None:
    """A wrapper that leaves the call out."""


def skipped_once(owner: object, name: str) -> ExitStack:
    """Leave out the next call of a method, unless the result is closed first."""
    stack = ExitStack()
    stack.enter_context(wrapped(owner, **{name: lambda *_, **__: stack.close()}))
    return stack
