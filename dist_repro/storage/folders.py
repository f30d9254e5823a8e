"""What a place for files provides, wherever it is."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Callable, Protocol, Union, runtime_checkable

from dist_repro.process.memory import Data

PathLike = Union[str, "os.PathLike[str]"]
#: A path, or an object store's URL.
Location = Union[Path, str]
#: Gives a file's bytes from the start, each time that writing it is tried.
Pieces = Callable[[], Iterable[Data]]


class Reader(Protocol):
    """An open file. Several threads may read it at once."""

    size: int

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """The number of bytes read, which is less than asked for only at the end of the file."""


class Folder(Protocol):
    """A place for files. A failure is an `OSError`, and a missing file is a `FileNotFoundError`."""

    #: Whether it is in an object store, which all ranks see alike, and which can neither rename nor append.
    remote: bool

    @property
    def location(self) -> Location: ...

    def __truediv__(self, name: str) -> Folder: ...

    def names(self) -> list[str]:
        """What it holds, sorted. Nothing, if it does not exist."""

    def open(self, name: str) -> AbstractContextManager[Reader]: ...

    def lines(self, name: str) -> Iterator[bytes]: ...

    def write(self, name: str, pieces: Pieces, size: int = 0) -> None:
        """Write a file, which appears durably and whole, or not at all. A very large one needs its `size`, roughly."""

    def remove(self, name: str) -> None:
        """Remove a file. It is no error if it is gone already."""


@runtime_checkable
class ObjectFolder(Folder, Protocol):
    """A folder in an object store, for code that must not import fsspec, which a local run does without."""

    def create(self, name: str, data: bytes) -> None:
        """Write a small object unless there is one."""


def read(file: Reader, offset: int, size: int) -> bytearray:
    data = bytearray(size)
    del data[file.read_into(offset, memoryview(data)) :]
    return data
