"""Raw bytes, and direct access to memory that a library offers only through slow copies."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Callable, Union

import numpy as np

Data = Union[bytes, bytearray, memoryview]

_WRITABLE = 0x200  # PyBUF_WRITE

_from_memory: Callable[[int, int, int], memoryview] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))
#: All memory but the first page. Slicing it spares each window a call through ctypes.
_EVERYTHING = _from_memory(mmap.PAGESIZE, sys.maxsize - mmap.PAGESIZE, _WRITABLE)


class _Owned:
    """Describes raw memory to NumPy, which then keeps this object and so the memory's owner."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}


def view_of(owner: object, address: int, size: int) -> memoryview:
    """A view of an object's memory that keeps the object alive."""
    return np.asarray(_Owned(owner, address, size)).data


def release(address: int, size: int) -> None:
    """Give the whole pages of this memory back to the system. What they held is lost."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    if (length := (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def window(address: int, size: int) -> memoryview:
    """A writable view of raw memory. The caller must keep the memory's owner alive while it uses the view."""
    start = address - mmap.PAGESIZE
    return _EVERYTHING[start : start + size]
