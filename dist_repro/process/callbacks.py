"""Callbacks for hooks and signal handlers, which may outlive the object that they are for."""

from __future__ import annotations

import weakref
from typing import Callable


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Return a function that calls the method for as long as its object lives, and does not keep that alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: object) -> None:
        if alive := reference():
            alive(*args)

    return call
