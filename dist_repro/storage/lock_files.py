"""The file that holds a directory's lease, on a disk or in an object store."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from dist_repro.process.polling import polls
from dist_repro.storage.folders import Folder

if TYPE_CHECKING:  # it imports fsspec, which a local run does without
    from dist_repro.storage.remote import RemoteFolder

NAME = "lock"
#: A job writes its lease under this name first. Only one job at a time can create it.
_CLAIM = ".lock-claim"
#: Seconds after which a claim is taken to be a dead job's. A live one holds it for a few file operations.
_CLAIM_SECONDS = 10.0
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


def read(folder: Folder) -> bytes:
    """The file's content, or nothing if there is none. Opening it anew makes NFS ask the server."""
    with suppress(FileNotFoundError):
        return b"".join(folder.lines(NAME))
    return b""


class LockFile(Protocol):
    def take(self, expected: bytes, content: bytes) -> None:
        """Write the file, unless another job has changed it since it held `expected`."""

    def renew(self, content: bytes) -> None:
        """Write content of the same length."""

    def close(self) -> None: ...


class _OnDisk:
    """It uses no lock of the kernel's, since a file system may have none, or keep them for each host apart."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._path = folder, Path(folder.location)
        self._descriptor: int | None = None

    def _claim(self) -> int:
        for _ in polls(_CLAIM_SECONDS, 0.1):
            with suppress(FileExistsError):
                return os.open(self._path / _CLAIM, _CREATE, 0o666)
        self._folder.remove(_CLAIM)
        return os.open(self._path / _CLAIM, _CREATE, 0o666)

    def take(self, expected: bytes, content: bytes) -> None:
        self._descriptor = self._claim()
        try:
            if read(self._folder) == expected:
                self.renew(content)
                os.replace(self._path / _CLAIM, self._path / NAME)
                return
        except BaseException:
            self._folder.remove(_CLAIM)
            raise
        self._folder.remove(_CLAIM)

    def renew(self, content: bytes) -> None:
        """Write in place, so that a job which has lost its lease cannot overwrite the next holder's file."""
        assert self._descriptor is not None
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        os.write(self._descriptor, content)
        os.fsync(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class _InObjectStore:
    def __init__(self, folder: RemoteFolder) -> None:
        self._folder = folder

    def take(self, expected: bytes, content: bytes) -> None:
        if not expected:
            self._folder.create(NAME, content)
        elif read(self._folder) == expected:
            self.renew(content)

    def renew(self, content: bytes) -> None:
        self._folder.write(NAME, lambda: [content])

    def close(self) -> None:
        """Nothing is open."""


def lock_file_in(folder: Folder) -> LockFile:
    return _InObjectStore(cast("RemoteFolder", folder)) if folder.remote else _OnDisk(folder)
