"""Keeps a second live job out of a run's directory, without letting a dead one keep anybody out."""

from __future__ import annotations

import errno
import logging
import os
import socket
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from dist_repro.errors import ReproError, warn
from dist_repro.process.polling import polls
from dist_repro.process.shutdown import before_exit
from dist_repro.storage.folders import Folder

if TYPE_CHECKING:  # it imports fsspec, which a local run does without
    from dist_repro.storage.remote import RemoteFolder

logger = logging.getLogger("dist_repro")

NAME = "lock"
#: Seconds that a job which was just killed gets to die.
_DYING = 3.0
#: Seconds between renewals of a lease. One that misses three is a dead job's.
HEARTBEAT = 4.0
#: On a disk, another host must miss so many, since a network file system may show its writes late.
_MISSED_BEATS = 15


def _me() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _in_use(where: object, holder: str) -> ReproError:
    return ReproError(
        f"{where} is in use by another live job ({holder:.200}). Stop that job, or give this one its own directory. "
        "To read its checkpoints, use dist_repro.load(path) or run.resume(source=path). If that job's host has died, "
        f"remove the file `{NAME}` there."
    )


def _gone(where: object) -> ReproError:
    return ReproError(
        f"{where} has been deleted or moved since this job began, so it saves there no more: another job may have "
        "started in its place. To go on, make a new Run, or move the directory back."
    )


class Lock:
    """A job's hold on a directory, which lasts until the last reference to it is gone. The base class locks nothing."""

    #: How many runs of this process have acquired it, and not been closed.
    holders = 0

    def is_current(self) -> bool:
        return True

    def confirm(self) -> None:
        """Raise `ReproError` if another job has the directory now."""

    def release(self) -> None:
        """Let go early."""

    def leave(self) -> None:
        """One holder is done with it. The last one releases it."""
        self.holders -= 1
        if self.holders == 0:
            for key in [key for key, lock in _held.items() if lock is self]:
                del _held[key]
            self.release()


class _FileLock(Lock):
    """A POSIX record lock. Unlike flock's, it ends with its process even if forked loader workers live on.

    A network file system may keep the lock of a host that has died. So the holder also keeps rewriting the file.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._writing = folder, threading.Lock()
        try:
            self._open()
            try:
                self._take()
            except ReproError:
                if not self._holder_is_dead():
                    raise
                self.release()
                (folder / NAME).unlink(missing_ok=True)  # its lock stays with the old file
                self._open()
                self._take()
        except OSError as error:
            if not hasattr(self, "_close"):
                raise
            self.release()
            warn(f"{folder} is on a file system without locks ({error}). Make sure that no other job uses it.")
        except ReproError:
            self.release()
            raise
        else:
            self.beat()
            threading.Thread(target=_beat, args=[weakref.ref(self), self._released], daemon=True).start()

    def _open(self) -> None:
        self._descriptor = os.open(self._folder / NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_DSYNC, 0o666)
        self._released = threading.Event()
        self._close = weakref.finalize(self, os.close, self._descriptor)
        weakref.finalize(self, self._released.set)

    def beat(self) -> None:
        with self._writing, suppress(OSError):
            if self._close.alive:
                os.pwrite(self._descriptor, f"{_me():128}\n{os.urandom(8).hex()}".encode(), 0)

    def _holder_is_dead(self) -> bool:
        """Whether a holder on another host has stopped rewriting the file.

        A holder on this host is alive, or the kernel would have freed the lock. Jobs of the first release never rewrite
        the file, and so count as alive.
        """
        first = (self._folder / NAME).read_bytes()
        holder, _, beat = first.decode(errors="replace").partition("\n")
        if not beat or holder.rstrip().endswith(f" on {socket.gethostname()}"):
            return False
        seconds = _MISSED_BEATS * HEARTBEAT
        logger.warning("dist_repro: waiting up to %g s for a sign of life from %s.", seconds, holder.strip())
        # Opening the file anew makes NFS look at the server.
        return all((self._folder / NAME).read_bytes() == first for _ in polls(seconds, HEARTBEAT / 4))

    def _take(self) -> None:
        import fcntl

        for _ in polls(_DYING, 0.1):
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
        holder = os.pread(self._descriptor, 256, 0).decode(errors="replace").partition("\n")[0].strip()
        raise _in_use(self._folder, holder)

    def is_current(self) -> bool:
        """Whether the locked file is still in place. A notebook may have deleted the directory to start over."""
        with suppress(OSError):
            return self._close.alive and os.path.samestat(os.fstat(self._descriptor), os.stat(self._folder / NAME))
        return False

    def confirm(self) -> None:
        # The lock is dropped when any code in this process closes the file, as a backup of the run would.
        if self._close.alive:
            if not self.is_current():
                raise _gone(self._folder)
            self._take()

    def release(self) -> None:
        self._released.set()
        with self._writing:
            self._close()


def _beat(reference: weakref.ref[_FileLock], released: threading.Event) -> None:
    while not released.wait(HEARTBEAT) and (lock := reference()):
        lock.beat()
        del lock  # it is held until the last reference to it is gone


class _Lease(Lock):
    """Stands for a lock in an object store. The holder keeps rewriting an object, and a newcomer watches that."""

    def __init__(self, folder: RemoteFolder) -> None:
        self._folder = folder
        self._name = f"{_me()}, {os.urandom(4).hex()}"
        if first := _lease_text(folder):
            for _ in polls(3 * HEARTBEAT, HEARTBEAT / 4):
                if (now := _lease_text(folder)) != first:
                    break
            if now and now != first:
                raise _in_use(folder.location, now.partition("\n")[0])
        if first:
            _renew(folder, self._name)
        else:  # of two jobs that start together, `confirm` then refuses one
            folder.create(NAME, f"{self._name}\n".encode())
        self._released = threading.Event()
        self._thread = threading.Thread(target=_keep, args=(folder, self._name, self._released), daemon=True)
        self._thread.start()
        weakref.finalize(self, self._released.set)

    def confirm(self) -> None:
        if (holder := _lease_text(self._folder).partition("\n")[0]) != self._name:
            raise _in_use(self._folder.location, holder) if holder else _gone(self._folder.location)

    def is_current(self) -> bool:
        return _lease_text(self._folder).partition("\n")[0] == self._name

    def release(self) -> None:
        self._released.set()
        self._thread.join(HEARTBEAT)


def _lease_text(folder: Folder) -> str:
    with suppress(FileNotFoundError):
        return b"".join(folder.lines(NAME)).decode(errors="replace")
    return ""


def _renew(folder: Folder, name: str) -> None:
    folder.write(NAME, lambda: [f"{name}\n{os.urandom(8).hex()}".encode()])


def _keep(folder: Folder, name: str, released: threading.Event) -> None:
    while True:
        ending = released.wait(HEARTBEAT)
        with suppress(OSError):
            if _lease_text(folder).partition("\n")[0] != name:
                return  # the run was deleted, or a newcomer took this job for dead, and the next save will say so
            if ending:
                folder.remove(NAME)
            else:
                _renew(folder, name)
        if ending:
            return


_held: weakref.WeakValueDictionary[tuple[int, str], Lock] = weakref.WeakValueDictionary()


def acquire(folder: Folder) -> Lock:
    """The lock of a directory that exists. A process that has it already gets the same one."""
    location = folder.location
    key = os.getpid(), os.path.realpath(location) if isinstance(location, Path) else location
    lock = _held.get(key)
    if lock is None or not lock.is_current():
        if isinstance(location, Path):
            lock = Lock() if sys.platform == "win32" else _FileLock(location)
        else:
            lock = _Lease(cast("RemoteFolder", folder))
        _held[key] = lock
        before_exit("locks", release_all)
    lock.confirm()
    lock.holders += 1
    return lock


def release_all() -> None:
    for key in [key for key in _held if key[0] == os.getpid()]:
        _held.pop(key, Lock()).release()
