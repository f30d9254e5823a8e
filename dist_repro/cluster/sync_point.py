"""A sync point: any rank can ask that all meet after the same step, without a collective call in every step.

A thread on each rank polls a side channel. When a rank asks, rank 0 opens a round. Each thread reports the last step
that its rank has finished, and holds the rank at the end of the next one. The ranks then meet one step after the
latest report. The threads answer even while their ranks wait in the user's collectives, so holding one rank cannot
deadlock the round.

The threads poll 20 times a second, or less often above 500 ranks. Horovod, TensorFlow and an MPI without
MPI_THREAD_MULTIPLE cannot poll from a thread. There the ranks meet about once a second, and at most every other step.
"""

from __future__ import annotations

import atexit
import functools
import json
import os
import threading
import time
import weakref
from typing import Callable, TypedDict

from dist_repro.cluster.group import Cluster
from dist_repro.cluster.transport import SideChannel

#: Seconds after which a round that some rank does not answer is called off.
_PATIENCE = 10.0


class _Meeting(TypedDict):
    reasons: list[str]
    steps_to_next: int


def _joined(by_rank: list[list[str]]) -> list[str]:
    return sorted(set().union(*by_rank))


class SyncPoint:
    """The sync point of a job with one rank, and the base of the others."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._asked = False

    def request(self) -> None:
        """Ask the ranks to meet. It is safe in a signal handler and on any thread."""
        self._asked = True

    def reached(self, steps_done: int, reasons: Callable[[], list[str]]) -> list[str]:
        """Call it after each step. If the ranks meet there, it returns the reasons of all of them."""
        if not self._due(steps_done):
            return []
        return self._cluster.agree(f"the meeting after step {steps_done - 1}", reasons, _joined)

    def _due(self, steps_done: int) -> bool:
        if not self._asked:
            return False
        self._asked = False
        return True


class _Periodic(SyncPoint):
    """Where a backend has no side channel, the ranks meet about once a second, and at most at every other step."""

    def __init__(self, cluster: Cluster, steps_done: int) -> None:
        super().__init__(cluster)
        self._last, self._next, self._then = steps_done, steps_done + 2, time.monotonic()

    def reached(self, steps_done: int, reasons: Callable[[], list[str]]) -> list[str]:
        if steps_done < self._next:
            return []

        def decide(by_rank: list[list[str]]) -> _Meeting:
            per_second = (steps_done - self._last) / max(time.monotonic() - self._then, 1e-6)
            return {"reasons": _joined(by_rank), "steps_to_next": min(max(2, int(per_second)), 100)}

        meeting = self._cluster.agree(f"the meeting after step {steps_done - 1}", reasons, decide)
        self._last, self._next, self._then = steps_done, steps_done + meeting["steps_to_next"], time.monotonic()
        return meeting["reasons"]


class _OnRequest(SyncPoint):
    """The ranks meet only when one asks, in the rounds that this module's docstring describes."""

    def __init__(self, cluster: Cluster, steps_done: int, send: Callable[..., None]) -> None:
        super().__init__(cluster)
        self._send = send
        self._changed = threading.Condition()
        self._passed = steps_done
        self.holding = False
        self._meetings: set[int] = set()
        #: On rank 0: the round's number, when it was opened, and the reports so far.
        self._round, self._opened = 0, 0.0
        self._reports: list[int] | None = None

    def _due(self, steps_done: int) -> bool:
        with self._changed:
            if self.holding and not self._changed.wait_for(lambda: not self.holding, 3 * _PATIENCE):
                self.holding = False  # rank 0 is gone, which the next collective will report
            self._passed = steps_done
            due = {step for step in self._meetings if step <= steps_done}
            self._meetings -= due
            return bool(due)

    def _hold(self) -> int:
        with self._changed:
            self.holding = True
            return self._passed

    def _release(self, meeting: int | None) -> None:
        with self._changed:
            if meeting is not None:
                self._meetings.add(meeting)
            self.holding = False
            self._changed.notify_all()

    def hear(self, kind: str, number: int = 0, step: int | None = None) -> None:
        if kind == "ask":
            self._asked = True
        elif kind == "open":
            self._send("report", number, self._hold())
        elif kind == "close":
            self._release(step)
        elif kind == "report" and number == self._round and self._reports is not None and step is not None:
            self._reports.append(step)

    def act(self) -> None:
        if self._reports is not None:
            complete = len(self._reports) == self._cluster.world_size
            if complete or time.monotonic() > self._opened + _PATIENCE:
                meeting = max(self._reports) + 1 if complete else None
                self._reports = None
                if not complete:
                    self._asked = True  # try another round
                self._send("close", self._round, meeting)
                self._release(meeting)
        elif self._asked:
            self._asked = False
            if self._cluster.rank == 0:
                self._round, self._opened, self._reports = self._round + 1, time.monotonic(), [self._hold()]
            self._send("open" if self._cluster.rank == 0 else "ask", self._round)


class _Poller:
    """The one thread that uses a cluster's side channel."""

    def __init__(self, cluster: Cluster, side_channel: SideChannel) -> None:
        self._cluster, self._side_channel = cluster, side_channel
        #: Together the ranks look at most 10,000 times a second.
        self._pause = max(0.05, 1e-4 * cluster.world_size)
        self.served: dict[str, weakref.ref[_OnRequest]] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="dist_repro side channel", daemon=True)
        self._thread.start()
        side_channel.before_closing(self._stop)
        atexit.register(self._stop)

    def send(self, *message: str | int | None) -> None:
        self._side_channel.send(json.dumps(message))

    def _turn(self) -> float | None:
        """The pause before the next turn, or None if rank 0 is leaving."""
        for name in [name for name, reference in list(self.served.items()) if reference() is None]:
            del self.served[name]
        for name, *message in map(json.loads, self._side_channel.receive()):
            if name is None:
                return None
            if name in self.served and (point := self.served[name]()):
                point.hear(*message)
        live = [point for reference in list(self.served.values()) if (point := reference())]
        for point in live:
            point.act()
        return self._pause / (10 if any(point.holding for point in live) else 1)

    def _serve(self) -> None:
        pause: float | None = self._pause
        try:
            while pause is not None and not self._stopped.wait(pause):
                pause = self._turn()
            if self._cluster.rank == 0:  # the side channel may live in this process, and polling a dead one is noisy
                self.send(None)
                time.sleep(2 * self._pause)
        except RuntimeError:
            return  # a lost connection, which the next collective reports

    def _stop(self) -> None:
        if self._cluster.pid == os.getpid():
            self._stopped.set()
            self._thread.join(_PATIENCE)


@functools.cache
def _poller(cluster: Cluster) -> _Poller | None:
    side_channel = cluster.transport.side_channel()
    return None if side_channel is None else _Poller(cluster, side_channel)


def arrange(cluster: Cluster, call: str, steps_done: int) -> SyncPoint:
    """Collective: a sync point for the steps from here on."""
    if cluster.world_size == 1:
        return SyncPoint(cluster)
    name = cluster.agree(call, lambda: _poller(cluster) is not None, lambda able: all(able) and os.urandom(8).hex())
    poller = _poller(cluster)
    if poller is None or not name:
        return _Periodic(cluster, steps_done)
    point = _OnRequest(cluster, steps_done, functools.partial(poller.send, name))
    cluster.together(call, lambda: poller.served.update({name: weakref.ref(point)}))
    return point
