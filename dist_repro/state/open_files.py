"""How far the script has read a file. A resume moves the file that the script has opened again to the same place."""

from __future__ import annotations

import ctypes
import functools
import io
import os
from contextlib import suppress
from typing import Any, NamedTuple


class Position(NamedTuple):
    name: str
    #: What `tell()` gives. For a text file whose lines are iterated over, that is the end of the chunk in memory.
    offset: int
    #: For such a file, the characters that were taken from that chunk.
    taken: int | None = None


def is_read(value: Any) -> bool:
    """Whether it is a file that may be read, and not a pipe or a log."""
    with suppress(OSError, ValueError):
        is_open = isinstance(value, io.IOBase) and not value.closed and value.seekable() and value.readable()
        return is_open and "r" in str(getattr(value, "mode", "r"))
    return False


def size(file: Any) -> int | None:
    """Of a file that may also be written. If it grows, it is the launch's."""
    if not file.writable():
        return None
    return len(file.getvalue()) if hasattr(file, "getvalue") else os.fstat(file.fileno()).st_size


def _words(file: object) -> Any:
    return (ctypes.c_ssize_t * (io.TextIOWrapper.__basicsize__ // ctypes.sizeof(ctypes.c_ssize_t))).from_address(
        id(file)
    )


@functools.cache
def _index_of_taken() -> int:
    """Python has no way to ask for that number, so we find where it keeps it."""
    length = 1237
    probe = io.TextIOWrapper(io.BytesIO(b"\n".rjust(length) + b"more"), "ascii")
    next(probe)
    return list(_words(probe)).index(length)


def position(file: Any) -> Position:
    name = getattr(file, "name", "")
    name = os.path.basename(name) if isinstance(name, (str, os.PathLike)) else ""
    try:
        return Position(name, file.tell())
    except OSError:  # `next` has turned `tell` off
        return Position(name, file.buffer.tell(), _words(file)[_index_of_taken()])


def move(file: Any, saved: Position) -> bool:
    """Returns whether the file has come to the saved place."""
    if saved.taken is None:
        file.seek(saved.offset)
    elif position(file) != saved:
        file.seek(0)
        while next(file, None) and position(file) != saved:
            pass
    return position(file) == saved
