"""Starts a command, and ends every process that comes of it."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from dist_repro.process.polling import polls

#: Inherited by all descendants, so that those whose parent has died can still be recognised.
_TAG = "DIST_REPRO_LAUNCH"
_ENDING = ("SIGINT", "SIGTERM", "SIGHUP")


def _descendants(leader: subprocess.Popen[bytes], tag: str) -> list[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE and (
                os.getsid(process.pid) == leader.pid or process.environ().get(_TAG) == tag
            ):
                found.update([process, *process.children(recursive=True)])
    return sorted(found, key=lambda process: process.pid != leader.pid)  # the launcher first, or it restarts ranks


def _kill_all(leader: subprocess.Popen[bytes], tag: str) -> None:
    for _ in polls(30, 0.1):
        if not (alive := _descendants(leader, tag)):
            break
        for process in alive:
            with suppress(psutil.Error):
                process.kill()
    leader.wait()


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    numbers = (
        [signal.Signals[name] for name in _ENDING] if threading.current_thread() is threading.main_thread() else []
    )
    before = {
        number: signal.signal(number, handler) for number in numbers if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def launched(command: Sequence[str], variables: Mapping[str, str], log: Path) -> Iterator[Launched]:
    """Run a command, and on exit kill all its processes with SIGKILL. A signal to this one takes effect only then."""
    tag, received = os.urandom(12).hex(), []
    with _handling(lambda number, _: received.append(number)), log.open("wb") as file:
        leader = subprocess.Popen(
            command,
            env={**os.environ, **variables, _TAG: tag},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            yield Launched(leader, received)
        finally:
            _kill_all(leader, tag)
            if received:
                raise SystemExit(128 + received[0])


class Launched:
    def __init__(self, leader: subprocess.Popen[bytes], received: list[int]) -> None:
        self._leader, self._received = leader, received

    def status(self) -> int | None:
        """The command's exit status, or minus a signal that this process has received. None while it is to go on."""
        return -self._received[0] if self._received else self._leader.poll()
