"""Starts a command, and ends every process that comes of it."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Callable, TextIO, TypedDict

import psutil

from dist_repro.process import secrets
from dist_repro.process.deadlines import polls

#: Inherited by all descendants, so that those whose parent has died can still be recognised.
_TAG = "DIST_REPRO_LAUNCH"
_MAX_LINE = 1 << 14
_ENDING = ("SIGINT", "SIGTERM", "SIGHUP")


class PopenOptions(TypedDict, total=False):
    cwd: str
    preexec_fn: Callable[[], None]


def _descendants(tag: str, leader: int | None) -> list[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.status() != psutil.STATUS_ZOMBIE and (
                os.getsid(process.pid) == leader or process.environ().get(_TAG) == tag
            ):
                found.update([process, *process.children(recursive=True)])
    return sorted(found, key=lambda process: process.pid != leader)  # the launcher first, or it restarts ranks


def kill_all(tag: str, leader: int | None = None) -> None:
    for _ in polls(30, 0.1):
        if not (alive := _descendants(tag, leader)):
            break
        for process in alive:
            with suppress(psutil.Error):
                process.kill()


@contextmanager
def _logging(log: Path) -> Iterator[BinaryIO]:
    """A pipe whose lines go into a file, without their secrets. Scripts often print their settings."""

    def copy(descriptor: int, file: TextIO) -> None:
        with open(descriptor, errors="replace") as lines, file:
            for line in iter(lambda: lines.readline(_MAX_LINE), ""):
                print(secrets.masked(line), end="", file=file, flush=True)

    reading, writing = os.pipe()
    thread = threading.Thread(target=copy, args=[reading, log.open("w", errors="replace")], daemon=True)
    thread.start()
    try:
        with open(writing, "wb") as pipe:
            yield pipe
    finally:
        thread.join(10)


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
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
def launched(
    command: Sequence[str], variables: Mapping[str, str], log: Path, tag: str, options: PopenOptions
) -> Iterator[Callable[[], int | None]]:
    """Run a command, and on exit kill all its processes with SIGKILL. A signal to this one takes effect only then.

    It yields a function that polls the command's exit status, or minus a signal that this process has received.
    """
    received: list[int] = []
    with _handling(lambda number, _: received.append(number)), _logging(log) as file:
        leader = subprocess.Popen(
            command,
            env={**os.environ, **variables, _TAG: tag},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )
        try:
            yield lambda: -received[0] if received else leader.poll()
        finally:
            kill_all(tag, leader.pid)
            leader.wait()
            if received:
                raise SystemExit(128 + received[0])
