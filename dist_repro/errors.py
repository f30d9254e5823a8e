"""Our errors and warnings. Each message gives the cause, then the remedy."""

from __future__ import annotations

import operator
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep


class ReproError(Exception):
    """A request that cannot be met exactly. Collective calls raise it on every rank."""


class ReproWarning(UserWarning):
    """Something that may change the bits of a run, although the run can go on."""


#: The warnings so far that would explain a divergence, by its cause. The trace keeps them.
suspicions: dict[str, str] = {}


def warn(message: str, *, suspect: str | None = None) -> None:
    """Issue a `ReproWarning` that points at the user's line, however deep the call is."""
    if suspect is not None:
        suspicions[suspect] = message
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename.startswith(_PACKAGE) or "contextlib" in frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ReproWarning, stacklevel=level)


class Once:
    """Issues each warning only once, for checks that run again and again."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, message: str, *, about: str | None = None) -> None:
        """Warn, unless this warning was given before. `about` identifies a warning whose text varies."""
        if (subject := about or message) not in self._said:
            self._said.add(subject)
            warn(message)


def missing_extra(needer: str, module: str, extra: str) -> ReproError:
    return ReproError(
        f"{needer} needs {module}, which is not installed. "
        f"Run `pip install '.[{extra}]'` in a checkout of dist_repro, or `pip install {module}`."
    )


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1' or 'ranks 1, 2', cut short for large jobs."""
    ordered = sorted(ranks)
    text = ", ".join(map(str, ordered[:16]))
    if len(ordered) > 16:
        text += f" and {len(ordered) - 16} more"
    return ("rank " if len(ordered) == 1 else "ranks ") + text


def as_integer(value: Any) -> int | None:
    """The value of a Python or NumPy integer. None for anything else, booleans included."""
    if type(value).__name__ in ("bool", "bool_"):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None


def check_integer(name: str, value: object, minimum: int) -> int:
    number = as_integer(value)
    if number is None or number < minimum:
        raise ReproError(f"{name}={value!r} is not valid. Pass an integer of at least {minimum}.")
    return number
