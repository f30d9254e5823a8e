"""What must be finished as the process ends, and in which order."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401 (its own hook must be registered before ours)
import functools
import threading
from typing import Callable, Literal

Stage = Literal["saves", "traces", "locks"]
_ORDER: tuple[Stage, ...] = ("saves", "traces", "locks")

_callbacks: dict[Stage, Callable[[], None]] = {}


def _finish() -> None:
    for stage in _ORDER:
        if stage in _callbacks:
            _callbacks[stage]()


@functools.cache
def _register() -> None:
    # Unlike atexit's, this hook runs while thread pools still work, which an object store's client needs.
    threading._register_atexit(_finish)  # type: ignore[attr-defined]


def before_exit(stage: Stage, callback: Callable[[], None]) -> None:
    """Forked children call it too."""
    _callbacks[stage] = callback
    _register()
