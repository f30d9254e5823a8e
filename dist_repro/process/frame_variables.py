"""Reads and writes the variables of a running function."""

from __future__ import annotations

import ctypes
import inspect
import sys
from collections.abc import Mapping
from types import FrameType


def _has_copy(frame: FrameType) -> bool:
    """Before Python 3.13, a function's `f_locals` is a copy that the frame keeps."""
    return sys.version_info < (3, 13) and bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _drop_copy(frame: FrameType) -> None:
    """The copy would keep objects alive that the script lets go of. A debugger, or `locals()`, may be using it."""
    if _has_copy(frame) and sys.gettrace() is None and sys.getrefcount(frame.f_locals) <= 2:
        frame.f_locals.clear()


def read(frame: FrameType) -> dict[str, object]:
    found = dict(frame.f_locals)
    _drop_copy(frame)
    return found


def write(frame: FrameType, values: Mapping[str, object]) -> None:
    frame.f_locals.update(values)
    if _has_copy(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _drop_copy(frame)
