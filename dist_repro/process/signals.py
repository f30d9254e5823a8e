"""Turns a scheduler's signal into a request to save and stop, and keeps loader workers alive for it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import logging
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Callable

from dist_repro.errors import ReproError

#: The exit status after a save on a signal: EX_TEMPFAIL, which says "try again".
STATUS = 75
SIGNALS = tuple(signal.Signals[name] for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))
#: Seconds that SIGTERM waits for a process which is outside any step to begin one.
IDLE_LIMIT = 60.0

_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
#: The signals that loader workers ignore: the usual ones, and those of every run so far.
_shielded = set(SIGNALS)
_leaving_until = 0.0


def check_signals(given: Any) -> tuple[signal.Signals, ...]:
    try:
        chosen = tuple(map(signal.Signals, given))
    except (TypeError, ValueError):
        chosen = None
    if chosen is None or any(number.name in ("SIGKILL", "SIGSTOP") for number in chosen):
        raise ReproError(f"stop_on={given!r} is not valid. Pass signals that can be caught, as in [signal.SIGTERM].")
    return chosen


def _die(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _ignore(*_: Any) -> None:
    """A handler that does nothing. Unlike SIG_IGN, it is not inherited by the programs that a process starts."""


class _Handler:
    """Passes a signal to the listeners, and then to the handler that it has replaced."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self._pid = os.getpid()
        self._running = False

    def __call__(self, number: int, frame: Any) -> None:
        listeners = [listener for listener in _listeners if number in listener.signals and self._pid == os.getpid()]
        for listener in listeners:
            listener.hear(number, insist=number == signal.SIGTERM and not callable(self.previous))
        if not callable(self.previous):
            if not listeners and time.monotonic() > _leaving_until:
                _die(number)
        elif not self._running and self.previous is not signal.default_int_handler:
            self._running = True  # the user's handler may itself call the one that it replaced
            try:
                self.previous(number, frame)
            except SystemExit as request:
                # submitit's handler requeues the job and exits. SIGTERM may leave no time, so its exit is not delayed.
                if number == signal.SIGTERM or not listeners:
                    raise
                for listener in listeners:
                    listener.hold(request)
            finally:
                self._running = False
        elif not self._running and not listeners:
            raise KeyboardInterrupt


class Listener:
    """While one is alive, its signals call `on_signal` instead of ending the process."""

    def __init__(self, signals: Collection[signal.Signals], on_signal: Callable[[], None]) -> None:
        self.signals = signals
        self._on_signal = on_signal
        self.heard: int | None = None
        #: Set during a step or a save, either of which may take long.
        self.busy = False
        self.steps_begun = 0
        #: The exit that the signal's earlier handler asked for, which waits for the save.
        self.held_exit: SystemExit | None = None
        self._listening = False
        _shielded.update(signals)
        self._answered = threading.Event()

    def listen(self) -> None:
        """Install our handlers. Every step calls this, so that a handler which the user sets later is wrapped too."""
        for number in self.signals:
            if type(_signal.getsignal(number)) is not _Handler:  # signal's own tries to make an enum of it, slowly
                previous = signal.getsignal(number)
                if previous not in (None, signal.SIG_IGN) and threading.current_thread() is threading.main_thread():
                    signal.signal(number, _Handler(previous))
        if not self._listening:
            self._listening = True
            _listeners.add(self)
            if self.signals and threading.current_thread() is not threading.main_thread():
                logging.getLogger("dist_repro").warning(
                    "dist_repro: training is not on the main thread, so a signal ends it without a save. Call "
                    "run.stop() when the job must end, and pass Run(..., stop_on=()) to silence this."
                )

    def hear(self, number: int, *, insist: bool) -> None:
        """Note a signal. With `insist`, the process also ends if no step follows."""
        if insist and self.heard is None:
            self._start_idle_watch()
        self.heard = number
        self._on_signal()
        # The signal may have killed a stock loader's workers, for which torch would raise in the middle of the save.
        on_child_exit = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
        if getattr(on_child_exit, "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, _ignore)

    def hold(self, request: SystemExit) -> None:
        """Put off another handler's exit until after the save."""
        self.held_exit = request
        self._start_idle_watch()

    def _start_idle_watch(self) -> None:
        # The thread is given the event, because `answer` may replace it before the thread first runs.
        threading.Thread(target=self._end_if_idle, args=[self._answered], daemon=True).start()

    def _end_if_idle(self, answered: threading.Event) -> None:
        """End the process if no step follows the signal. Training may be over, and SIGTERM must still work then."""
        begun = self.steps_begun
        while not answered.wait(IDLE_LIMIT):
            if begun == self.steps_begun and not self.busy:
                print("dist_repro: no step followed the signal, so nothing new was saved.", file=sys.stderr, flush=True)
                os._exit(128 + signal.SIGTERM)
            begun = self.steps_begun

    def answer(self) -> None:
        """Note that the request has been met. A program that catches the exit may go on, and be signalled again."""
        global _leaving_until
        # When the first rank has gone, launchers send the rest SIGTERM, which must not take the place of their status.
        _leaving_until = time.monotonic() + IDLE_LIMIT
        for number in self.signals:
            atexit.register(signal.signal, number, signal.SIG_IGN)
        self._answered.set()
        self.heard, self._answered = None, threading.Event()

    def close(self) -> None:
        """Stop listening, so that the signals act as they did before."""
        _listeners.discard(self)
        self._answered.set()


def _forget_in_child() -> None:
    """Restore the earlier handlers in a forked child.

    A helper such as a pool's worker must die of `terminate()`, even while it runs no Python.
    """
    for number in signal.Signals:
        if type(handler := signal.getsignal(number)) is _Handler:
            signal.signal(number, handler.previous)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


@contextmanager
def starting_workers(method: str) -> Iterator[None]:
    """Block the run's signals while loader workers start.

    The workers inherit the block, until they call `shield_worker`. Under a fork server nothing is blocked, since the
    server would keep the signals blocked for good.
    """
    if method == "forkserver" or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _shielded)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield_worker() -> None:
    """Make this loader worker ignore the run's signals.

    Schedulers signal every process of a job, and the rank needs batches until it has saved.
    """
    can_block = hasattr(signal, "pthread_sigmask")
    # A spawned worker learns the run's signals from the mask that it has inherited.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ()) if can_block else set()
    numbers = {*_shielded, *(number for number in blocked if isinstance(number, signal.Signals))}
    for number in numbers:
        signal.signal(number, _ignore)
    if can_block:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
