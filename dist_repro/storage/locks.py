"""Keeps a second live job out of a run's directory, without letting a dead one keep anybody out.

The holder has a lease: a file with a random name for the job, which a thread keeps rewriting. Its first line names
the holder, its second says how to recognise that process, and its third changes with each heartbeat.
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

from dist_repro.errors import ReproError
from dist_repro.process.identity import Identity
from dist_repro.process.polling import polls
from dist_repro.process.shutdown import before_exit
from dist_repro.storage import lock_files
from dist_repro.storage.folders import Folder
from dist_repro.storage.lock_files import NAME

logger = logging.getLogger("dist_repro")

#: Seconds that a job which was just killed gets to die.
_DYING = 3.0
#: Seconds between renewals of a lease, and how many a holder that we cannot see must miss to count as dead.
HEARTBEAT = 4.0
_MISSED_BEATS = 5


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
    first = lock_files.read(folder)
    if not first:
        return first
    if _seen_alive(folder, first) is None:
        seconds = _MISSED_BEATS * HEARTBEAT
        logger.warning("dist_repro: waiting up to %g s for a sign of life from %.200s.", seconds, _holder(first))
        readings = (lock_files.read(folder) for _ in polls(seconds, HEARTBEAT / 4))
        now = next((reading for reading in readings if reading != first), first)
        if now and now != first:
            raise _in_use(folder, _holder(now))
        return now
    for _ in polls(_DYING, 0.1):
        now = lock_files.read(folder)
        if not now or _seen_alive(folder, now) is False:
            return now
    raise _in_use(folder, _holder(now))


class _Heartbeat:
    """Renews a lease until it is stopped. It is apart from the `Lease`, so that its thread does not keep that alive."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._file, self._pid = folder, lock_files.lock_file_in(folder), os.getpid()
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
        return _holder(lock_files.read(self._folder)) == self.holder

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
        holder = _holder(lock_files.read(self._folder))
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
