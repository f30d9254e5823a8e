"""What must be finished as the process ends, in which order, and with which status."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 (its own hook must be registered before ours)
import ctypes
import functools
import os
import threading
from contextlib import ExitStack, suppress
from typing import Callable, Literal, get_args

Stage = Literal["status", "calls", "due saves", "saves", "traces", "watcher", "locks", "splits", "handlers"]
_ORDER: tuple[Stage, ...] = get_args(Stage)

_callbacks: dict[Stage, Callable[[], None]] = {}
_leave = os._exit


def _run(stage: Stage) -> None:
    if callback := _callbacks.pop(stage, None):
        callback()


def _finish() -> None:
    with ExitStack() as stages:  # one that fails does not keep the others from running
        for stage in reversed(_ORDER):
            stages.callback(_run, stage)


@functools.cache
def _register() -> None:
    # Unlike atexit's, this hook runs while thread pools still work, which an object store's client needs.
    with suppress(RuntimeError):  # the process is ending already
        threading._register_atexit(_finish)  # type: ignore[attr-defined]


def before_exit(stage: Stage, callback: Callable[[], None]) -> None:
    """Set the function that runs at this stage of the process's exit. Forked children run it too."""
    _callbacks[stage] = callback
    _register()
    # A worker process may run atexit's hooks by hand, and then leave by os._exit.
    atexit.unregister(_finish)
    atexit.register(_finish)


def set_exit_status(status: int) -> None:
    """Change the status of a process that is ending, and let all of Python's own shutdown run first.

    Python has no way to do that from an exit hook. The C library's hooks run after Python has gone, last one first.
    """
    library = ctypes.CDLL(None)
    register = library["__cxa_atexit"]
    register(library["_exit"], ctypes.c_void_p(status & 0xFF), None)
    register(library["fflush"], None, None)
    os._exit = lambda _: _leave(status)  # type: ignore[assignment]  # the way out of multiprocessing's forked children
