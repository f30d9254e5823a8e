"""A folder in an object store, reached through fsspec."""

from __future__ import annotations

import io
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Callable, TypeVar

import fsspec
import fsspec.asyn

from dist_repro.errors import ReproError, missing_extra
from dist_repro.storage.folders import Pieces, Reader

T = TypeVar("T")

logger = logging.getLogger("dist_repro")

#: For how many seconds a failing request is tried again.
PATIENCE = 120.0
_FINAL = (FileNotFoundError, PermissionError, ReproError)
#: Errors of the stores' own clients that no second try can cure.
_HOPELESS = re.compile(r"Credentials|ParamValidation|NotImplementedError|TypeError|^OSError: Forbidden")
#: An upload's parts have at least this size. S3 takes 10,000 of them, and some stores only equal ones.
PART = 50 << 20
_MAX_PARTS = 9000

if hasattr(os, "register_at_fork"):  # before fsspec 2025.3.2, a forked worker would wait for its parent's thread
    os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)


def _persist(request: Callable[[], T]) -> T:
    """Make a request, and try it again for a while if the failure may pass."""
    deadline, pause = None, 0.25
    while True:
        try:
            return request()
        except _FINAL:
            raise
        except Exception as error:  # each store's client has exceptions of its own
            deadline = deadline or time.monotonic() + PATIENCE
            text, refused = f"{type(error).__name__}: {error}", getattr(error, "status_code", None) in (401, 403)
            if refused or _HOPELESS.search(text) or time.monotonic() > deadline:
                raise OSError(text) from error
            logger.warning("dist_repro: the object store failed (%r). Trying again in %g s.", error, pause)
            time.sleep(pause)
            pause = min(2 * pause, 8)


class _Object:
    def __init__(self, system: fsspec.AbstractFileSystem, path: str) -> None:
        self._system, self._path = system, path
        self.size: int = _persist(lambda: system.size(path))

    def read_into(self, offset: int, buffer: memoryview) -> int:
        end = min(offset + len(buffer), self.size)
        data = _persist(lambda: self._system.cat_file(self._path, start=offset, end=end)) if end > offset else b""
        buffer[: len(data)] = data
        return len(data)


class RemoteFolder:
    remote = True

    def __init__(self, url: str, system: fsspec.AbstractFileSystem | None = None) -> None:
        self.location = url.rstrip("/")
        self._system = system or _connect(url)

    def __truediv__(self, name: str) -> RemoteFolder:
        return RemoteFolder(f"{self.location}/{name}", self._system)

    def _path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def names(self) -> list[str]:
        try:
            paths = _persist(lambda: self._system.ls(self.location, detail=False))
        except FileNotFoundError:
            return []
        return sorted({path.rpartition("/")[2] for path in paths} - {""})

    @contextmanager
    def open(self, name: str) -> Iterator[Reader]:
        yield _Object(self._system, self._path(name))

    def lines(self, name: str) -> Iterator[bytes]:
        yield from io.BytesIO(_persist(lambda: self._system.cat_file(self._path(name))))

    def write(self, name: str, pieces: Pieces, size: int = 0) -> None:
        part = max(PART, -(-size // _MAX_PARTS))

        def upload() -> None:
            file = self._system.open(self._path(name), "wb", block_size=part)
            try:
                for piece in pieces():
                    rest = memoryview(piece)
                    while rest:  # the client sends its buffer once that is full, so fill it exactly
                        rest = rest[file.write(rest[: part - file.tell() % part]) :]
                file.close()
            except BaseException as error:
                with suppress(Exception):
                    file.discard()
                file.closed = True  # or collecting it would publish the part that was written
                if isinstance(error, FileNotFoundError) and "upload" in str(error).lower():
                    raise OSError(str(error)) from error  # a lost reply has ended this upload, so start another
                raise

        _persist(upload)

    def create(self, name: str, data: bytes) -> None:
        """Write a small object unless there is one. Where the store or its client cannot promise that, just write."""
        try:
            self._system.pipe_file(self._path(name), data, mode="create")
        except Exception:  # clients and stores each report a taken name, and a lack of this feature, in their own way
            if name not in self.names():
                self.write(name, lambda: [data])

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            _persist(lambda: self._system.rm_file(self._path(name)))

    def copy(self, name: str, target: RemoteFolder) -> None:
        _persist(lambda: self._system.cp_file(self._path(name), target._path(name)))


def _connect(url: str) -> fsspec.AbstractFileSystem:
    protocol = url.partition("://")[0]
    try:
        # Other ranks change the store, so nothing that it said before can be trusted.
        return fsspec.core.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)[0]
    except ImportError as error:
        if protocol in ("s3", "s3a"):
            raise missing_extra(url, "s3fs", "s3") from error
        raise ReproError(f"{url} needs a package that is not installed. {error}") from error
    except (TypeError, ValueError) as error:
        raise ReproError(f"Cannot use {url} ({error}). Pass a directory, or a URL such as s3://bucket/run.") from error
