"""Reads where Python's global generator stands. `random.getstate` would make 625 integers for it, at every step."""

from __future__ import annotations

import ctypes
import functools
import random
import struct
import sys
from typing import Any

#: The count of words used, and the first two. All words change together, so those stand for the rest.
_FIELDS = struct.Struct("<III")


def _slowly(generator: Any) -> bytes:
    words = generator.getstate()[1]
    return _FIELDS.pack(words[-1], words[0], words[1])


def _directly(generator: Any) -> bytes:
    return ctypes.string_at(id(generator) + object.__basicsize__, _FIELDS.size)


@functools.cache
def _layout_is_known() -> bool:
    probe = random.Random(1)
    probe.random()
    return sys.implementation.name == "cpython" and _directly(probe) == _slowly(probe)


def position() -> bytes:
    return _directly(random.random.__self__) if _layout_is_known() else _slowly(random)  # type: ignore[attr-defined]
