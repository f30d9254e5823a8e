"""Turns a scheduler's signal into a request to save and stop, and keeps loader workers alive for it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import ctypes
import logging
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Callable, NoReturn, Optional

from dist_repro.errors import ReproError
from dist_repro.process.shutdown import before_exit, set_exit_status

logger = logging.getLogger("dist_repro")

_Callback = Callable[[int, Optional[FrameType]], object]

#: The usual exit status after a save on a signal: EX_TEMPFAIL, which says "try again".
_STATUS = 75
#: Chooses another, for a scheduler that does not take that one for a request to restart.
_STATUS_VARIABLE = "DIST_REPRO_EXIT_STATUS"
SIGNALS = tuple(signal.Signals[name] for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))
#: Seconds that SIGTERM waits for a process which is outside any step to begin one.
IDLE_LIMIT = 60.0

_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
#: The signals that loader workers ignore: the usual ones, and those of every run so far.
_shielded = set(SIGNALS)
_leaving_until = 0.0
#: By signal, the earlier handlers that wait for the save, and whether one of them is running.
_held: dict[int, _Callback] = {}
_releasing = False
#: What another thread has asked the main one to do.
_errands: list[Callable[[], None]] = []


def exit_status() -> int:
    """The status with which a process ends once it has saved on a signal."""
    text = os.environ.get(_STATUS_VARIABLE, "").strip() or str(_STATUS)
    if not (text.isdecimal() and 0 < int(text) < 256):
        raise ReproError(f"{_STATUS_VARIABLE} is {text!r}. Set it to a number from 1 to 255, or unset it.")
    return int(text)


def check_signals(given: Iterable[int]) -> tuple[signal.Signals, ...]:
    exit_status()  # a wrong one must not wait for the signal to be found
    try:
        chosen = tuple(map(signal.Signals, given))
    except (TypeError, ValueError):
        chosen = None
    if chosen is None or any(number.name in ("SIGKILL", "SIGSTOP") for number in chosen):
        raise ReproError(f"stop_on={given!r} is not valid. Pass signals that can be caught, as in [signal.SIGTERM].")
    return tuple(dict.fromkeys([*chosen, *_of_submitit()])) if given is SIGNALS else chosen


def _of_submitit() -> list[signal.Signals]:
    """The signal by which submitit warns of the time limit, if this job is one of its own."""
    if "submitit" not in sys.modules:
        return []
    handlers = {number: signal.getsignal(number) for number in signal.Signals}
    inner = {number: one.previous if type(one) is _Handler else one for number, one in handlers.items()}
    return [number for number, one in inner.items() if getattr(one, "__name__", "").startswith("checkpoint_and_")]


def _die(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def _ignore(*_: object) -> None:
    """A handler that does nothing. Unlike SIG_IGN, it is not inherited by the programs that a process starts."""


def _overlook_dead_workers() -> None:
    """The signal may have killed a stock loader's workers, for which torch would raise wherever the main thread is.

    That may be inside our own handler, so this comes before anything that takes time.
    """
    on_child_exit = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    if getattr(on_child_exit, "__module__", "").startswith("torch."):
        signal.signal(signal.SIGCHLD, _ignore)


class _Handler:
    """Passes a signal to the listeners. The handler that it has replaced may exit, so that one waits for the save."""

    def __init__(self, previous: _Callback | int | None) -> None:
        self.previous = previous
        self._pid = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        listeners = [listener for listener in _listeners if number in listener.signals and self._pid == os.getpid()]
        users = self.previous if callable(self.previous) and self.previous is not signal.default_int_handler else None
        if _errands:
            _errands.pop()()
        elif _releasing:  # the user's handler is calling the one that it replaced
            if users is not None:
                users(number, frame)
        elif listeners:
            _overlook_dead_workers()
            if users is not None:
                _held[number] = users
            for listener in listeners:
                listener.hear(number)
        elif callable(self.previous):
            self.previous(number, frame)
        elif time.monotonic() > _leaving_until:
            _die(number)


def call_held_handlers() -> None:
    """Call the handlers whose signals we have taken. They may raise, as submitit's does once it has requeued."""
    global _releasing
    _releasing = True
    try:
        while _held:
            number, handler = _held.popitem()
            handler(number, sys._getframe())
    finally:
        _releasing = False


def _call_held_handlers_at_exit() -> None:
    try:
        call_held_handlers()
    except SystemExit as request:
        set_exit_status(request.code if isinstance(request.code, int) else int(request.code is not None))


class _Exit(SystemExit):
    """Another thread can raise only a class, so this one knows its status."""

    def __init__(self) -> None:
        super().__init__(exit_status())


def _on_main_thread(errand: Callable[[], None], numbers: Collection[int]) -> bool:
    """Have the main thread run a function now, even if it sleeps. False if none of these signals leads to us."""
    number = next((number for number in numbers if type(signal.getsignal(number)) is _Handler), None)
    if number is not None:
        _errands.append(errand)
        signal.pthread_kill(threading.main_thread().ident or 0, number)
    return number is not None


def _exit() -> NoReturn:
    raise SystemExit(exit_status())


def interrupt(thread: threading.Thread, numbers: Collection[int]) -> None:
    """From another thread, make this one exit as it would after a save."""
    if thread is not threading.main_thread() or not _on_main_thread(_exit, numbers):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Exit))


class Listener:
    """While one is alive, its signals call `on_signal` instead of ending the process."""

    def __init__(
        self, signals: Collection[signal.Signals], on_signal: Callable[[], None], on_idle: Callable[[], None]
    ) -> None:
        """`on_idle` is called if the script is ended because no step has followed the signal."""
        self.signals = signals
        self._on_signal, self._on_idle = on_signal, on_idle
        self.heard: int | None = None
        #: Set during a step or a save, either of which may take long.
        self.busy = False
        self.steps_begun = 0
        #: In place of `IDLE_LIMIT`, where the run can save as the script ends.
        self.patience: float | None = None
        self._listening = self._watching = False
        self._answered_at = -math.inf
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
            before_exit("handlers", _call_held_handlers_at_exit)
            if self.signals and threading.current_thread() is not threading.main_thread():
                logger.warning(
                    "dist_repro: training is not on the main thread, so a signal ends it without a save. Call "
                    "run.stop() when the job must end, and pass Run(..., stop_on=()) to silence this."
                )

    def hear(self, number: int) -> None:
        # A script that is on its way out after a save is left to finish its `finally` blocks.
        if (number == signal.SIGTERM or number in _held) and not self._watching and not self._is_leaving():
            self._watching = True
            # The thread is given the event, because `answer` may replace it before the thread first runs.
            threading.Thread(target=self._watch, args=[number, self._answered], daemon=True).start()
        self.heard = number
        self._on_signal()

    def _is_leaving(self) -> bool:
        return time.monotonic() < self._answered_at + IDLE_LIMIT

    def _watch(self, number: int, answered: threading.Event) -> None:
        """Act on the signal if no step follows it. Training may be over, and SIGTERM must still work then."""
        begun, since = self.steps_begun, time.monotonic()
        while not answered.wait(IDLE_LIMIT / 60) and threading.main_thread().is_alive():
            if self.busy or begun != self.steps_begun:
                begun, since = self.steps_begun, time.monotonic()
            elif time.monotonic() - since >= min(IDLE_LIMIT, self.patience or IDLE_LIMIT):
                self._watching = False
                _on_main_thread(self._give_up, [number, *self.signals])
                return

    def _give_up(self) -> None:
        self._on_idle()
        if _held:  # the user's handler decides what becomes of the process
            call_held_handlers()
        else:
            logger.warning("dist_repro: no step has followed SIGTERM, so the script ends here.")
            raise SystemExit(exit_status() if self.patience else 128 + signal.SIGTERM)

    def answer(self) -> None:
        """Note that the request has been met. A program that catches the exit may go on, and be signalled again."""
        global _leaving_until
        # When the first rank has gone, launchers send the rest SIGTERM, which must not take the place of their status.
        _leaving_until = time.monotonic() + IDLE_LIMIT
        for number in self.signals:
            atexit.register(signal.signal, number, signal.SIG_IGN)
        self._answered.set()
        self._answered_at = time.monotonic()
        self.heard, self._answered, self._watching = None, threading.Event(), False

    def close(self) -> None:
        """Stop listening, so that the signals act as they did before."""
        _listeners.discard(self)
        self._answered.set()
        call_held_handlers()


def _forget_in_child() -> None:
    """Restore the earlier handlers in a forked child.

    A helper such as a pool's worker must die of `terminate()`, even while it runs no Python.
    """
    _held.clear()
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
