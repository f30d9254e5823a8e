"""Raw bytes, and direct access to memory that a library offers only through slow copies."""

from __future__ import annotations

import ctypes
from typing import Callable, Union

Data = Union[bytes, bytearray, memoryview]

_WRITABLE = 0x200  # PyBUF_WRITE

_from_memory: Callable[[int, int, int], memoryview] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))


def window(address: int, size: int) -> memoryview:
    """A writable view of raw memory. The caller must keep the memory's owner alive while it uses the view."""
    return _from_memory(address, size, _WRITABLE)
