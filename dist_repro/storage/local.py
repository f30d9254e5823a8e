"""A folder on a local or mounted file system."""

from __future__ import annotations

import errno
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from dist_repro.storage.folders import Pieces, Reader

#: After this many bytes the disk is told to begin, so that little is left for the final fsync.
_WRITE_BEHIND = 1 << 24


class _File:
    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._position = threading.Lock()
        self.size = os.fstat(file.fileno()).st_size

    def _read_some(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._position:
            self._file.seek(offset)
            return self._file.readinto(buffer) or 0

    def read_into(self, offset: int, buffer: memoryview) -> int:
        done = 0
        while done < len(buffer) and (count := self._read_some(offset + done, buffer[done:])):
            done += count
        return done


class LocalFolder:
    remote = False

    def __init__(self, path: Path) -> None:
        self.location = path

    def __truediv__(self, name: str) -> LocalFolder:
        return LocalFolder(self.location / name)

    def names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.location))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _regular(self, name: str) -> Path:
        """A link could lead anywhere, and reading a pipe or a device might never end."""
        path = self.location / name
        if not stat.S_ISREG(os.lstat(path).st_mode):
            raise OSError(errno.EINVAL, "it is a link or a special file; put a copy of the file in its place")
        return path

    @contextmanager
    def open(self, name: str) -> Iterator[Reader]:
        with FileIO(self._regular(name)) as file:
            yield _File(file)

    def lines(self, name: str) -> Iterator[bytes]:
        with self._regular(name).open("rb", buffering=1 << 16) as file:
            yield from file

    def write(self, name: str, pieces: Pieces, size: int = 0) -> None:
        partial = self.location / f".{name}.partial"
        with partial.open("wb") as file:
            started = 0
            for piece in pieces():
                file.write(piece)
                if file.tell() - started >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
                    with suppress(OSError):
                        os.posix_fadvise(file.fileno(), started, 0, os.POSIX_FADV_DONTNEED)
                    started = file.tell()
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, self.location / name)

    def remove(self, name: str) -> None:
        (self.location / name).unlink(missing_ok=True)

    def sync(self) -> None:
        """Make the names of its files durable."""
        if os.name == "posix":
            descriptor = os.open(self.location, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # SMB and others cannot do it
                    raise
            finally:
                os.close(descriptor)
