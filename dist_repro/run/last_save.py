"""Makes a save that waits for a next step which never comes, for a script that neither saves again nor closes its run.

It fell due on training's last batch, or a signal asked for it after that. The run is kept here until the process
ends, or until the script goes on to another `Run`.
"""

from __future__ import annotations

import logging
import os
import sys
from typing import Callable, NamedTuple

from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError
from dist_repro.process.shutdown import before_exit
from dist_repro.storage.folders import Location

logger = logging.getLogger("dist_repro")

#: Seconds to wait at exit for the other ranks. One of them may have failed, or have much left to do.
_PATIENCE = 120.0


class Waiting(NamedTuple):
    cluster: Cluster
    #: It keeps the run alive, which the script may have dropped.
    make: Callable[[], None]
    #: `sys.last_value` as it fell due.
    last_error: object


_waiting: dict[Location, Waiting] = {}


def add(path: Location, cluster: Cluster, make: Callable[[], None]) -> None:
    _waiting[path] = Waiting(cluster, make, getattr(sys, "last_value", None))
    before_exit("due saves", _at_exit)


def discard(path: Location) -> None:
    _waiting.pop(path, None)


def make_all(cluster: Cluster | None = None) -> None:
    """Collective: make the saves that are waiting. A run that an uncaught exception has ended gets none."""
    while _waiting:
        path, waiting = _waiting.popitem()
        ours = waiting.cluster.pid == os.getpid() and cluster in (None, waiting.cluster)
        if not ours or waiting.last_error is not getattr(sys, "last_value", None):
            continue
        try:
            waiting.make()
        except ReproError as error:
            logger.warning(
                "dist_repro: the save that was due after the last batch could not be made in %s. Call run.close() on "
                "every rank when training ends. %s",
                path,
                error,
            )


def _at_exit() -> None:
    for waiting in _waiting.values():
        transport = waiting.cluster.transport
        transport.timeout = min(transport.timeout, _PATIENCE)
    make_all()
