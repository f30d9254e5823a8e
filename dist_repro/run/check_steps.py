"""The steps that a preempted run takes after its save, so that the resume has something to repeat and compare.

They are undone from a copy of the state in host memory. So a run takes none if it holds more than 256 MiB besides its
models and optimizers, as in a replay buffer, and none without a trace.

A loop around `with run.step():` that reads no loader of ours takes only one, since we cannot see where it will end. If
it ends before that step, the code after it runs, and the process exits with 75 at its next `run.save()` or at its end.
"""

from __future__ import annotations

import os
import statistics
import threading
import time
from collections import deque
from typing import Callable

from dist_repro.cluster.group import Cluster
from dist_repro.process import signals
from dist_repro.process.shutdown import before_exit, set_exit_status
from dist_repro.process.steps import Outcome, Step
from dist_repro.state.registry import Registry
from dist_repro.state.rollback import Rollback

#: Seconds that they may be expected to take, with the copying of the state. A single one may take most of `LIMIT`.
BUDGET = 5.0
#: Seconds after which the script is ended without them. An evaluation may have begun, or another rank may be gone.
LIMIT = 30.0
#: A cautious guess at the bytes per second at which state is copied out and back.
_COPY_RATE = 5e8

_running: set[CheckSteps] = set()


def _set_status_if_running() -> None:
    """Exit with status 75 if the script has ended inside its check steps. Its checkpoint is from before them."""
    for check in _running:
        if check.pid == os.getpid():
            check.watchdog.cancel()
            set_exit_status(signals.exit_status())


class CheckSteps:
    def __init__(self, cluster: Cluster, registry: Registry, count: int) -> None:
        self._cluster, self._registry, self._count = cluster, registry, count
        self.pid = cluster.pid
        self._left = 0
        self._seconds: deque[float] = deque(maxlen=5)
        self._since: float | None = None
        self._rollback: Rollback | None = None

    @property
    def running(self) -> bool:
        return self._rollback is not None

    def start_clock(self) -> None:
        """Start timing steps. A step's time runs from the end of the one before, without any save in between."""
        if self._since is None:
            self._since = time.monotonic()

    def pause_clock(self) -> None:
        self._since = None

    def step_ended(self, step: Step) -> bool:
        """Time the step, and return whether the check steps are over.

        They never go past the end of a pass, where the script may evaluate or finish.
        """
        now = time.monotonic()
        if self._since is not None:
            self._seconds.append(now - self._since)
        self._since = now
        if not self.running:
            return False
        self._left -= 1
        return self._left <= 0 or step.ends_pass or step.defers_save or step.outcome is not Outcome.FINISHED

    def begin(self, *, give_up: Callable[[], None]) -> bool:
        """Collective, after the save: copy the state and start the check steps. False if there is no time for one.

        Another thread calls `give_up` if they take too long.
        """
        if not self._count:
            return False

        def affordable() -> int:
            copying, each = self._registry.size / _COPY_RATE, max(statistics.median(self._seconds or [BUDGET]), 1e-6)
            return min(self._count, max(int((BUDGET - copying) / each), int(copying + each < 0.8 * LIMIT)))

        self._left = self._cluster.agree("the check steps", affordable, min)
        if self._left <= 0:
            return False
        self._rollback = Rollback(self._registry)
        self.watchdog = threading.Timer(LIMIT, give_up)
        self.watchdog.daemon = True
        self.watchdog.start()
        _running.add(self)
        before_exit("status", _set_status_if_running)
        return True

    def undo(self) -> None:
        """Put the state back as it was saved. It is not collective, since a step may have failed on one rank only."""
        rollback, self._rollback = self._rollback, None
        assert rollback is not None
        _running.discard(self)
        self.watchdog.cancel()
        rollback.apply()
