"""What must be finished as the process ends, and in which order."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401 (its own hook must be registered before ours)
import functools
import threading
from typing import Callable, Literal, get_args

Stage = Literal["due saves", "saves", "traces", "watcher", "locks", "splits", "status"]
_ORDER: tuple[Stage, ...] = get_args(Stage)

_callbacks: dict[Stage, Callable[[], None]] = {}


def _finish() -> None:
    for stage in _ORDER:
        if callback := _callbacks.pop(stage, None):
            callback()


@functools.cache
def _register() -> None:
    # Unlike atexit's, this hook runs while thread pools still work, which an object store's client needs.
    threading._register_atexit(_finish)  # type: ignore[attr-defined]


def before_exit(stage: Stage, callback: Callable[[], None]) -> None:
    """Set the function that runs at this stage of the process's exit. Forked children run it too."""
    _callbacks[stage] = callback
    _register()
    # A worker process may run atexit's hooks by hand, and then leave by os._exit.
    atexit.unregister(_finish)
    atexit.register(_finish)
