"""Keeps a second live job out of a run's directory, without letting a dead one keep anybody out.

The holder has a lease: a file with a random name for the job, which a thread keeps rewriting. Its first line names
the holder, its second says how to recognise that process, and its third changes with each heartbeat. The file of an
earlier release does not say how to recognise its process, which is therefore judged by its heartbeat alone.
"""

from __future__ import annotations

import json
import logging
import os
import socket
import threading
import weakref
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dist_repro.errors import ReproError
from dist_repro.process.deadlines import polls
from dist_repro.process.shutdown import before_exit
from dist_repro.storage.folders import Folder, ObjectFolder

logger = logging.getLogger("dist_repro")

NAME = "lock"
#: A job writes its lease under this name first. Only one job at a time can create it.
_CLAIM = ".lock-claim"
#: Seconds after which a claim is taken to be a dead job's. A live one holds it for a few file operations.
_CLAIM_SECONDS = 10.0
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)

#: Seconds that a job which was just killed gets to die.
_DYING = 3.0
#: Seconds between renewals of a lease, and how many a holder that we cannot see must miss to count as dead.
HEARTBEAT = 4.0
_MISSED_BEATS = 5


def _pid_space() -> str | None:
    """A name for the set of processes that can see each other's ids. None where the system gives none.

    A host's name would not do: a replacement pod keeps it, and two containers on one host may share it.
    """
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    return None


def _start_time(pid: int) -> str | None:
    """Clock ticks from boot to the process's start, or "ended" for a zombie. None if they cannot be read."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "ended" if state == b"Z" else fields[18].decode()
    return None


class Identity(NamedTuple):
    """Names a process so that a later one can tell for certain whether it has ended."""

    pid_space: str | None
    pid: int
    #: Tells the process from a later one with the same id.
    start_time: str | None

    @classmethod
    def own(cls) -> Identity:
        return cls(_pid_space(), os.getpid(), _start_time(os.getpid()))

    def is_alive(self) -> bool | None:
        """None if the process cannot be seen from here."""
        if self.pid_space is None or self.pid_space != _pid_space():
            return None
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass  # it is another user's
        start_time = _start_time(self.pid)
        return None if start_time is None else start_time == self.start_time


def _read(folder: Folder) -> bytes:
    """The lease's content, or nothing if there is none. Opening it anew makes NFS ask the server."""
    with suppress(FileNotFoundError):
        return b"".join(folder.lines(NAME))
    return b""


class _OnDisk:
    """The lease's file on a disk.

    It uses no lock of the kernel's, since a file system may have none, or keep them for each host apart.
    """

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
        """Write the file, unless another job has changed it since it held `expected`."""
        self._descriptor = self._claim()
        try:
            if _read(self._folder) == expected:
                self.renew(content)
                os.replace(self._path / _CLAIM, self._path / NAME)
                return
        except BaseException:
            self._folder.remove(_CLAIM)
            raise
        self._folder.remove(_CLAIM)

    def renew(self, content: bytes) -> None:
        """Write content of the same length.

        It is written in place, so that a job which has lost its lease cannot overwrite the next holder's file.
        """
        assert self._descriptor is not None
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        os.write(self._descriptor, content)
        os.fsync(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class _InObjectStore:
    """The lease's file in an object store, with the methods of `_OnDisk`."""

    def __init__(self, folder: ObjectFolder) -> None:
        self._folder = folder

    def take(self, expected: bytes, content: bytes) -> None:
        if not expected:
            self._folder.create(NAME, content)
        elif _read(self._folder) == expected:
            self.renew(content)

    def renew(self, content: bytes) -> None:
        self._folder.write(NAME, lambda: [content])

    def close(self) -> None:
        """Nothing is open."""


def _holder(lease: bytes) -> str:
    return lease.partition(b"\n")[0].decode(errors="replace").strip()


def _place(folder: Folder) -> str:
    return str(folder.location) if folder.remote else os.path.realpath(folder.location)


def _place_digest(folder: Folder) -> int:
    """Tells a lease from a copy of it in another directory. A URL itself may hold credentials."""
    return zlib.crc32(os.fsencode(_place(folder)))


def _in_use(folder: Folder, holder: str) -> ReproError:
    return ReproError(
        f"{folder.location} is in use by another live job ({holder:.200}). Stop that job, or give this one its own "
        "directory. To read its checkpoints, use dist_repro.load(path) or run.resume(source=path)."
    )


def _seen_alive(folder: Folder, lease: bytes) -> bool | None:
    """Whether the lease's process still runs and holds this directory. None if only its heartbeat can tell."""
    with suppress(LookupError, TypeError, ValueError):
        place, *fields = json.loads(lease.split(b"\n")[1])
        process = Identity(*fields)
        if process == Identity.own():
            return False  # `acquire` has looked among this process's live leases
        alive = process.is_alive()
        return None if alive and place != _place_digest(folder) else alive
    return None


def _wait_until_free(folder: Folder) -> bytes:
    """Raise if a live job has the lease. Otherwise return the file's content, which is a dead job's or empty."""
    first = _read(folder)
    if not first:
        return first
    if _seen_alive(folder, first) is None:
        seconds = _MISSED_BEATS * HEARTBEAT
        logger.warning("dist_repro: waiting up to %g s for a sign of life from %.200s.", seconds, _holder(first))
        readings = (_read(folder) for _ in polls(seconds, HEARTBEAT / 4))
        now = next((reading for reading in readings if reading != first), first)
        if now and now != first:
            raise _in_use(folder, _holder(now))
        return now
    for _ in polls(_DYING, 0.1):
        now = _read(folder)
        if not now or _seen_alive(folder, now) is False:
            return now
    raise _in_use(folder, _holder(now))


class _Heartbeat:
    """Renews a lease until it is stopped. It is apart from the `Lease`, so that its thread does not keep that alive."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._file = _InObjectStore(folder) if isinstance(folder, ObjectFolder) else _OnDisk(folder)
        self.holder = f"process {os.getpid()} on {socket.gethostname()}, {os.urandom(8).hex()}"
        self._process = json.dumps([_place_digest(folder), *Identity.own()])
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="dist_repro lease", daemon=True)

    def _content(self) -> bytes:
        return f"{self.holder}\n{self._process}\n{os.urandom(8).hex()}\n".encode()

    def start(self) -> None:
        try:
            self._file.take(_wait_until_free(self._folder), self._content())
        except BaseException:
            self._file.close()
            raise
        with suppress(RuntimeError):  # an exiting Python may start no thread, and the lease then just runs out
            self._thread.start()

    def is_current(self) -> bool:
        return _holder(_read(self._folder)) == self.holder

    def _keep(self) -> None:
        while not self._stopped.wait(HEARTBEAT):
            with suppress(OSError):
                if self.is_current():  # otherwise the next save will say what has happened
                    self._file.renew(self._content())
        with suppress(OSError):
            if self.is_current():
                self._folder.remove(NAME)
        with suppress(OSError):
            self._file.close()

    def stop(self) -> None:
        """Give the lease up. In a forked child it does nothing."""
        if self._pid == os.getpid():
            self._stopped.set()
            # The garbage collector may call this on any thread.
            if self._thread.is_alive() and threading.current_thread() is not self._thread:
                self._thread.join(HEARTBEAT)


class Lease:
    """A job's hold on a directory. It lasts until it is released, or the last reference to it is gone."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        #: How many runs of this process have acquired it, and not been closed.
        self.holders = 0
        self._take()

    def _take(self) -> None:
        self._heartbeat = _Heartbeat(self._folder)
        self._heartbeat.start()
        self.release = weakref.finalize(self, self._heartbeat.stop)
        self.release.atexit = False  # the last saves come first
        before_exit("locks", release_all)

    def is_current(self) -> bool:
        return self.release.alive and self._heartbeat.is_current()

    def confirm(self) -> None:
        """Raise `ReproError` unless this job still has the directory."""
        if not self.release.alive:
            self._take()  # one of the user's exit handlers is saving, after ours have run
        holder = _holder(_read(self._folder))
        if not holder:
            raise ReproError(
                f"{self._folder.location} has been deleted or moved since this job began, or another job has used it "
                "while this one was suspended, so this one saves there no more. To go on, make a new Run, or move the "
                "directory back."
            )
        if holder != self._heartbeat.holder:
            raise _in_use(self._folder, holder)

    def leave(self) -> None:
        """One holder is done with it. The last one releases it."""
        self.holders -= 1
        if self.holders == 0:
            self.release()


_held: weakref.WeakValueDictionary[tuple[int, str], Lease] = weakref.WeakValueDictionary()


def acquire(folder: Folder) -> Lease:
    """The lease of a directory that exists. A process that has it already gets the same one."""
    key = os.getpid(), _place(folder)
    lease = _held.get(key)
    if lease is None or not lease.is_current():
        lease = _held[key] = Lease(folder)
    lease.confirm()
    lease.holders += 1
    return lease


def release_all() -> None:
    for lease in list(_held.values()):
        lease.release()
