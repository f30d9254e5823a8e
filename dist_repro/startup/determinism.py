"""Turns the frameworks' deterministic switches on, and back to what they were."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Callable, Protocol

import threadpoolctl

from dist_repro import frameworks, job
from dist_repro.cluster.backends import horovod
from dist_repro.errors import ReproError, check_integer, warn
from dist_repro.job import Mode, Scalar
from dist_repro.startup import fusion

#: The values of CUBLAS_WORKSPACE_CONFIG with which cuBLAS is deterministic. We set the first.
CUBLAS_WORKSPACES = (":4096:8", ":16:8")


class Switches(Protocol):
    def make_deterministic(self, undo: ExitStack, *, strict: bool) -> None:
        """Set every switch, pushing onto `undo` what puts it back."""

    def enforce(self, *, strict: bool) -> None:
        """Set back any switch that the script has turned off. Each step calls it, so it must be quick."""

    def set_threads(self, undo: ExitStack, count: int) -> None: ...

    def environment(self) -> Mapping[str, Scalar]:
        """Versions, hardware and switches, each a `Scalar`. It must not start a device."""


SWITCHES = frameworks.Slot[Switches]()
_OMP = "OMP_NUM_THREADS"

_mode: Mode = False
_threads: int | None = None
_undo = ExitStack()
#: The variables that have their value from us, and not from the user.
exported: set[str] = set()
#: The settings that the last `configure` came too late for, each with its remedy.
too_late: list[str] = []


def mode() -> Mode:
    return _mode


def threads() -> int | None:
    return _threads


def check_mode(value: object) -> Mode:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value == "warn":
        return "warn"
    raise ReproError(f"{value!r} is not a deterministic mode. Pass True, False or 'warn'.")


def choose_threads(enabled: Mode, threads: object) -> int | None:
    """The thread count to fix, if any. Sums change with it, and launchers change it with the number of processes."""
    if threads is not None:
        return check_integer("threads", threads, 1)
    if not enabled:
        return None
    text = os.environ.get(_OMP, "").split(",")[0].strip() or "1"
    if _OMP in exported and text == str(_threads):
        return 1
    return check_integer(_OMP, int(text) if text.isdecimal() else text, 1)


def set_deterministic(enabled: Mode = True) -> None:
    """Set all deterministic switches, or with False put back what was there.

    With "warn", an operation that has no deterministic form warns instead of raising. Some that do have
    one then do not use it, so that mode promises no exactness.
    """
    enabled = check_mode(enabled)
    configure(enabled, choose_threads(enabled, _threads if enabled else None))
    refuse_if_too_late()


def refuse_if_too_late() -> None:
    """`configure` does not raise by itself, because `init` must tell all ranks."""
    if too_late and _mode is True:
        raise ReproError(too_late[0])


def configure(enabled: Mode, threads: int | None) -> None:
    global _mode, _threads
    _undo.close()
    too_late.clear()
    _mode, _threads = enabled, threads
    job.init_options().update({"deterministic": enabled, "threads": threads})
    if threads is not None:
        _undo.enter_context(threadpoolctl.threadpool_limits(threads, user_api="blas"))
        if _OMP not in os.environ:  # Lightning and Accelerate would divide the cores among their processes
            _export(_OMP, str(threads))
    if enabled:
        _fix_fusion()
    frameworks.on_import("settings", _configure_framework)
    for name in frameworks.imported():
        _configure_framework(name)
    if enabled is True:
        # TensorFlow reads these once, possibly as it is imported, so they cannot wait for that.
        _export("TF_DETERMINISTIC_OPS", "1")
        _export("TF_CUDNN_DETERMINISTIC", "1")
    if enabled == "warn":
        warn(
            "deterministic='warn' lets nondeterministic operations run, so results may differ from run "
            "to run. Use deterministic=True for exact results."
        )


def enforce() -> None:
    if _mode:
        for switches in SWITCHES.active():
            switches.enforce(strict=_mode is True)


def _export(name: str, value: str, *, still_read: Callable[[], bool] = lambda: True) -> None:
    before = os.environ.get(name)
    os.environ[name] = value
    if before != value:
        exported.add(name)

    def undo() -> None:
        exported.discard(name)
        if still_read() and os.environ.get(name) == value:
            os.environ.pop(name, None)
            if before is not None:
                os.environ[name] = before

    _undo.callback(undo)


def _fix_fusion() -> None:
    if (running := horovod.live()) is None:
        for name, value in fusion.variables().items():
            # Once Horovod has read it, the variable stays as the record of what it read.
            _export(name, value, still_read=lambda: horovod.live() is None)
    elif fusion.follows_timing(os.environ) and running.size() > 2:  # two numbers have one sum
        too_late.append(
            "hvd.init() has already run with tensor fusion on, so the order in which gradients are added depends on "
            "timing. Call dist_repro.init() before hvd.init(), or start the job with `dist-repro run -- COMMAND`."
        )


def _configure_framework(name: str) -> None:
    switches = SWITCHES.of(name)
    if _threads is not None:
        switches.set_threads(_undo, _threads)
    if _mode:
        switches.make_deterministic(_undo, strict=_mode is True)


def assign(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute until `undo` closes."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
