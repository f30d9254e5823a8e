"""Brings to all ranks, after the same step, what one of them may learn at any moment: above all, a signal."""

from __future__ import annotations

import functools
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Callable, NoReturn

from dist_repro.cluster import sync_point
from dist_repro.cluster.group import Cluster
from dist_repro.process import signals as os_signals
from dist_repro.process.callbacks import weakly
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run.save_policy import SaveInterval, SavePolicy

#: The reasons for the ranks to meet.
_SIGNAL, _STOP, _TIME, _FAILED_SAVE = "signal", "stop", "time", "failed save"


class _Requests:
    """The flags that other threads and signal handlers set. They hold only this, so that they keep no run alive."""

    def __init__(self, cluster: Cluster) -> None:
        self.sync_point = sync_point.SyncPoint(cluster)
        self.save_failed = self.stop = False
        #: The run's methods for a signal, and for one that no step follows.
        self.on_signal: Callable[[], None] = lambda: None
        self.on_idle: Callable[[], None] = lambda: None

    def hear(self) -> None:
        self.meet()
        self.on_signal()

    def give_up(self) -> None:
        self.on_idle()

    def meet(self) -> None:
        self.sync_point.request()

    def report_failed_save(self) -> None:
        self.save_failed = True
        self.meet()


class Preemption(Observer):
    def __init__(
        self,
        cluster: Cluster,
        policy: SavePolicy,
        interval: SaveInterval,
        signals: Collection[signal.Signals],
        raise_failed_save: Callable[[], None],
    ) -> None:
        self._cluster, self._policy, self._interval = cluster, policy, interval
        self._raise_failed_save = raise_failed_save
        self._requests = _Requests(cluster)
        self._listener = os_signals.Listener(signals, self._requests.hear, self._requests.give_up)
        #: For the thread of a background save to call.
        self.on_failed_save = self._requests.report_failed_save
        self._time_announced = False
        self._held_exit: BaseException | None = None
        #: Whether the request to stop came from a signal, on any rank.
        self.signalled = False

    def notify(self, *, on_signal: Callable[[], None], on_idle: Callable[[], None]) -> None:
        """Have these methods called from the signal handler."""
        self._requests.on_signal, self._requests.on_idle = weakly(on_signal), weakly(on_idle)

    def start(self, call: str, steps_done: int) -> None:
        """Collective: set up the sync point for the steps from here on."""
        self._requests.sync_point = sync_point.arrange(self._cluster, call, steps_done)
        self._restart_clock()
        if self._must_stop():
            self._requests.meet()

    def before_step(self, step: Step) -> None:
        self._listener.listen()
        self._listener.busy = True
        self._listener.steps_begun += 1
        self._listener.patience = None

    def wait_at_most(self, seconds: float | None) -> None:
        """How long SIGTERM waits for the next step."""
        self._listener.patience = seconds

    def after_step(self, step: Step) -> None:
        """Meet the other ranks if any has asked to. Nearly always none has, and then nothing is sent."""
        self._listener.busy = False
        if step.outcome is not Outcome.FINISHED:
            return
        if not self._time_announced and self._cluster.rank == 0 and self._interval.timed_out():
            self._time_announced = True
            self._requests.meet()
        self._act_on(self._requests.sync_point.reached(step.steps_done, self._reasons))

    def meet_now(self, call: str) -> None:
        """Collective, between steps: learn at once what the other ranks have heard."""
        self._act_on(self._cluster.agree(call, self._reasons, lambda by_rank: sorted(set().union(*by_rank))))

    def keep_waiting(self) -> None:
        """Have a signal wait however long the gap between steps is. A trainer hands us control at its end."""
        self._listener.listen()
        self._listener.busy = True

    @property
    def heard(self) -> int | None:
        """The signal that this rank has got, if any."""
        return self._listener.heard

    def _act_on(self, reasons: list[str]) -> None:
        self.signalled |= _SIGNAL in reasons
        if _STOP in reasons or _TIME in reasons:
            self._policy.request(stop=_STOP in reasons)
        if _FAILED_SAVE in reasons:
            self._raise_failed_save()

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._listener.busy = True
        try:
            yield
        finally:
            self._listener.busy = False
        self._restart_clock()

    def stop(self) -> None:
        """Ask all ranks to save and stop. It is safe on any thread, and in a signal handler."""
        self._requests.stop = True
        self._requests.meet()

    def stopped(self) -> None:
        """The request to stop has been met, so the signal's earlier handler gets its turn.

        If that raises, the error waits for the check steps. It may have had a job to requeue before any rank exits.
        """
        self._requests.stop = self.signalled = False
        self._listener.answer()
        try:
            os_signals.call_held_handlers()
        except (Exception, SystemExit) as error:
            self._held_exit = error

    def exit(self) -> NoReturn:
        held, self._held_exit = self._held_exit, None
        os_signals.call_held_handlers()  # those of a signal that has come since
        raise held or SystemExit(os_signals.exit_status())

    def interrupter(self) -> Callable[[], None]:
        """A function with which another thread can make this one exit."""
        return functools.partial(os_signals.interrupt, threading.current_thread(), self._listener.signals)

    def close(self) -> None:
        self._listener.close()

    def _must_stop(self) -> bool:
        return self._requests.stop or self._listener.heard is not None

    def _restart_clock(self) -> None:
        self._interval.restart()
        self._time_announced = False

    def _reasons(self) -> list[str]:
        failed, self._requests.save_failed = self._requests.save_failed, False
        found = {_STOP: self._must_stop(), _TIME: self._time_announced, _FAILED_SAVE: failed}
        found[_SIGNAL] = self._listener.heard is not None
        return [reason for reason, holds in found.items() if holds]
