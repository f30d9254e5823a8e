"""Chooses the backend that fits how this process was started."""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from typing import Any

from dist_repro.cluster import launchers
from dist_repro.cluster.group import Cluster
from dist_repro.cluster.launchers import Launch
from dist_repro.cluster.transport import Alone, Transport
from dist_repro.errors import ReproError, missing_extra

NAMES = ("auto", "single", "torch")


def _torch_group() -> Launch | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return Launch("torch.distributed", distributed.get_rank(), distributed.get_world_size(), None)


def _locate() -> Launch:
    """A live process group knows best. The launcher adds the local rank where the two agree."""
    live, launch = _torch_group(), launchers.detect()
    if live is None:
        return launch or Launch("no launcher", 0, 1, 0)
    if launch is not None and launch[1:3] == live[1:3]:
        return live._replace(local_rank=launch.local_rank)
    return live


def _open(backend: str, place: Launch, timeout: float) -> Transport:
    if place.world_size == 1:
        return Alone()
    if importlib.util.find_spec("torch") is None:
        raise missing_extra(f"A job of {place.world_size} ranks under {place.launcher}", "torch", "torch")
    from dist_repro.cluster.torch_distributed import TorchTransport

    return TorchTransport(place, timeout)


def connect(backend: Any, timeout: float, previous: Cluster | None) -> Cluster:
    """Reach the other ranks, keeping the connection of an earlier `init` if it still fits."""
    if backend not in NAMES:
        raise ReproError(f"backend={backend!r} is unknown. Pass one of {', '.join(map(repr, NAMES))}.")
    place = Launch("no launcher", 0, 1, 0) if backend == "single" else _locate()
    name = backend
    if backend == "auto":
        name = "single" if place.world_size == 1 else "torch"

    if previous is not None and previous.pid != os.getpid():
        previous = None
    if previous and (previous.backend, previous.rank, previous.world_size) == (name, *place[1:3]):
        cluster = previous
    else:
        cluster = Cluster(name, _open(name, place, timeout), place.local_rank)
        atexit.register(_close, cluster)
    cluster.transport.timeout = timeout
    cluster.guessed = backend == "auto"
    return cluster


def _close(cluster: Cluster) -> None:
    if cluster.pid == os.getpid():
        cluster.transport.close()


def check_unchanged(cluster: Cluster) -> None:
    """Refuse to go on as copies of rank 0 when a group made after `init` shows that there are more ranks."""
    live = _torch_group()
    if cluster.guessed and live is not None and live[1:3] != (cluster.rank, cluster.world_size):
        raise ReproError(
            f"dist_repro.init() found rank {cluster.rank} of {cluster.world_size}, but {live.launcher} now "
            f"says rank {live.rank} of {live.world_size}. Call dist_repro.init() after setting that up, or "
            "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT first."
        )
