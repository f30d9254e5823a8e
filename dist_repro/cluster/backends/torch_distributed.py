"""The torch.distributed backend: a gloo group of our own, beside whatever the user opens.

It raises the soft limit on open files to suit the job's size. From 256 ranks on, it connects two ranks only when they
first talk, if torch has TORCH_GLOO_LAZY_INIT. It notices a rank's exit within seconds, if the rank died of an exception
or the job runs under torchrun.
"""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import TimeoutError
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Callable

import numpy as np
import torch
import torch.distributed as dist

from dist_repro.cluster import launchers
from dist_repro.cluster.backends.torch_store import StoreBarrier, StoreSideChannel
from dist_repro.cluster.launchers import Launch
from dist_repro.cluster.transport import GRACE, Transport, absence, lost
from dist_repro.errors import ReproError
from dist_repro.process.deadlines import Caller, polls
from dist_repro.process.memory import Data
from dist_repro.torch import private

_CHUNK = 1 << 26
_OTHER_FILES = 768
#: Connecting all pairs takes minutes near 1,000 ranks. Older torch ignores the variable.
LAZY_FROM, _LAZY = 256, "TORCH_GLOO_LAZY_INIT"


def _torchrun_owns_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _await_listener(host: str, port: int, timeout: float) -> None:
    """Wait until rank 0's port is open. TCPStore's own retries overrun the timeout severalfold."""
    for _ in polls(timeout, 0.05):
        try:
            socket.create_connection((host, port), timeout=min(timeout, 10)).close()
            return
        except OSError as error:
            why = f"within {timeout:g} s (MASTER_ADDR:MASTER_PORT is {host}:{port}: {error})"
    raise ReproError(absence("init()", [0], why))


def _open_store(place: Launch, timeout: float) -> dist.Store:
    if dist.is_initialized():
        store: dist.Store = private.default_store()
        return store
    host, port = launchers.master()
    if not host or not port or port > 65535:
        raise ReproError(
            f"{place.launcher} announces {place.world_size} ranks, but MASTER_ADDR={host!r} and "
            f"MASTER_PORT={port!r} do not say where rank 0 listens. Set both, or call "
            "torch.distributed.init_process_group() before dist_repro.init()."
        )
    serve = place.rank == 0 and not _torchrun_owns_store()
    if not serve:
        _await_listener(host, port, timeout)
    try:
        # multi_tenant lets a later init_process_group share the port.
        return dist.TCPStore(host, port, place.world_size, serve, timedelta(seconds=timeout), False, multi_tenant=True)
    except RuntimeError as error:
        raise ReproError(
            f"Cannot open the store at {host}:{port} ({error}). Check MASTER_ADDR, or pick a free MASTER_PORT."
        ) from error


@contextmanager
def _connection() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise lost(error) from error


def broadcast_edges(rank: int, size: int) -> Iterator[tuple[int, int]]:
    """The senders and receivers of a broadcast from rank 0 that concern one rank, in order.

    The longest jumps come first. So where each host has 2, 4 or 8 neighbouring ranks, it receives one copy.
    """
    for span in (1 << bit for bit in reversed(range((size - 1).bit_length()))):
        if rank % (2 * span) == span:
            yield rank - span, rank
        elif rank % (2 * span) == 0 and rank + span < size:
            yield rank, rank + span


def _allow_sockets(count: int) -> None:
    """Raise the limit on open files. gloo connects every pair of ranks, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count + _OTHER_FILES:
            wanted = count + 2 * _OTHER_FILES
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _gloo_group(store: dist.Store, rank: int, size: int, timeout: float) -> dist.ProcessGroupGloo:
    """Make our group. A large job connects only the pairs that it uses. A small one connects all, and fails early."""
    lazy = size >= LAZY_FROM and _LAZY not in os.environ
    if lazy:
        os.environ[_LAZY] = "1"
    try:
        return dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
    finally:
        if lazy:
            del os.environ[_LAZY]


class TorchTransport(Transport):
    """Sends host tensors only, so it works beside NCCL and never touches a GPU."""

    def __init__(self, place: Launch, timeout: float) -> None:
        self.rank, self.world_size, self.timeout = place.rank, place.world_size, timeout
        self._caller = Caller()
        #: Set once the store has stopped answering.
        self._failure: ReproError | None = None
        _allow_sockets(3 * self.world_size)  # for the store, for our group, and for one of the user's
        store = dist.PrefixStore("dist_repro", _open_store(place, timeout))
        with _connection():
            self._barrier = StoreBarrier(store, self.rank, self.world_size, timeout)
        try:
            self._store = dist.PrefixStore(f"{self._barrier.attempt}/gloo", store)
            self.group: Any = _gloo_group(self._store, self.rank, self.world_size, timeout)
        except RuntimeError as error:
            raise ReproError(
                f"The ranks met, but gloo cannot connect them ({error}). Set GLOO_SOCKET_IFNAME to the "
                "network interface that joins the hosts, and allow a few open files for each rank (ulimit -n)."
            ) from error

    def barrier(self, call: str) -> None:
        """Wait for all ranks. A thread does it, because a request to a store in a frozen process never returns."""
        if self._failure is None:
            with _connection(), suppress(TimeoutError):
                return self._caller.call(lambda: self._barrier.barrier(call, self.timeout), self.timeout + 3 * GRACE)
            self._failure = ReproError(
                absence(call, [0], f"within {self.timeout:g} s (the store on its host is silent)")
            )
        raise self._failure

    def gather(self, data: Data) -> list[Data]:
        if self.rank == 0:
            return [data, *(self._receive(rank) for rank in range(1, self.world_size))]
        self._send(data, 0)
        return []

    def broadcast(self, data: Data, root: int) -> Data:
        """Send along a binomial tree. gloo's own broadcast runs on threads that can abort the interpreter at exit."""
        for sender, receiver in broadcast_edges((self.rank - root) % self.world_size, self.world_size):
            if (sender + root) % self.world_size == self.rank:
                self._send(data, (receiver + root) % self.world_size)
            else:
                data = self._receive((sender + root) % self.world_size)
        return data

    def side_channel(self) -> StoreSideChannel:
        return StoreSideChannel(dist.PrefixStore("side channel", self._store), self.rank)

    def abort(self) -> None:
        if self._failure is None:
            with suppress(RuntimeError, TimeoutError):
                self._caller.call(self._barrier.leave, GRACE)

    def is_open(self) -> bool:
        return self.group is not None

    def close(self) -> None:
        if _torchrun_owns_store():  # any other store may have ended with rank 0
            self.abort()
        self.group = None

    def _move(self, operation: Callable[..., dist.Work], tensor: torch.Tensor, peer: int) -> None:
        with _connection():
            operation([tensor], peer, 0).wait(timedelta(seconds=self.timeout))

    def _send(self, data: Data, peer: int) -> None:
        view = np.frombuffer(data, np.uint8)
        self._move(self.group.send, torch.tensor([view.size], device="cpu"), peer)
        for start in range(0, view.size, _CHUNK):
            self._move(self.group.send, torch.from_numpy(view[start : start + _CHUNK].copy()), peer)

    def _receive(self, peer: int) -> Data:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._move(self.group.recv, size, peer)
        data = np.empty(int(size), np.uint8)
        for start in range(0, data.size, _CHUNK):
            self._move(self.group.recv, torch.from_numpy(data[start : start + _CHUNK]), peer)
        return data.data
