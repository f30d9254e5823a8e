"""Names a process so that a later one can tell for certain whether it has ended."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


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
