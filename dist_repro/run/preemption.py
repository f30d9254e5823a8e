"""What one rank may learn at any moment, and all must act on at the same step."""

from __future__ import annotations

import signal
from collections.abc import Collection

from dist_repro.cluster import sync_point
from dist_repro.cluster.group import Cluster
from dist_repro.process.signals import Listener
from dist_repro.run.save_interval import SaveInterval

#: The reasons for a meeting.
SIGNAL, TIME, FAILED_SAVE = "signal", "time", "failed save"


class _Bell:
    """Other threads and signal handlers hold this, so that they do not keep a run alive."""

    def __init__(self, cluster: Cluster) -> None:
        self.sync_point = sync_point.SyncPoint(cluster)
        self.save_failed = False

    def ring(self) -> None:
        self.sync_point.request()

    def report_failed_save(self) -> None:
        self.save_failed = True
        self.ring()


class Interruptions:
    def __init__(self, cluster: Cluster, schedule: SaveInterval, signals: Collection[signal.Signals]) -> None:
        self._cluster, self._schedule = cluster, schedule
        self._bell = _Bell(cluster)
        self.listener = Listener(signals, self._bell.ring)
        self.on_failed_save = self._bell.report_failed_save
        self._time_announced = False

    def start(self, call: str, steps_done: int) -> None:
        """Collective."""
        self._bell.sync_point = sync_point.arrange(self._cluster, call, steps_done)
        self.saved()
        if self.listener.heard is not None:
            self._bell.ring()

    def saved(self) -> None:
        self._schedule.restart()
        self._time_announced = False

    def after_step(self, steps_done: int) -> list[str]:
        """The reasons to act now, which are the same on all ranks. Nearly always none, and then nothing is sent."""
        if not self._time_announced and self._cluster.rank == 0 and self._schedule.timed_out():
            self._time_announced = True
            self._bell.ring()
        return self._bell.sync_point.reached(steps_done, self._reasons)

    def _reasons(self) -> list[str]:
        failed, self._bell.save_failed = self._bell.save_failed, False
        found = {SIGNAL: self.listener.heard is not None, TIME: self._time_announced, FAILED_SAVE: failed}
        return [reason for reason, holds in found.items() if holds]
