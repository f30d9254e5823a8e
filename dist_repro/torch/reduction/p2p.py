"""Moves tensors between pairs of processes without waiting, over each backend."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Callable

import torch
import torch.distributed as dist

from dist_repro.cluster.group import Cluster
from dist_repro.cluster.transport import absence, lost
from dist_repro.errors import ReproError
from dist_repro.process.deadlines import polls
from dist_repro.torch import devices

#: A peer, and flat bytes to send to it or to fill from it.
Transfers = Sequence[tuple[int, torch.Tensor]]
Wait = Callable[[], None]

#: Keeps our messages apart from others in the same group.
_TAG = 32700
_CALL = "The reduction of gradients"


class Channel:
    """All processes make the same calls in the same order, and a pair's messages arrive in order."""

    rank = 0
    size = 1
    thread_safe = False
    #: Whether a device's tensors travel without passing through the host.
    direct = False

    def start(self, sends: Transfers, receives: Transfers) -> Wait:
        """Tensors on a device pass through the host, unless a subclass knows better."""
        landing = [(peer, t if t.is_cpu else torch.empty_like(t, device="cpu")) for peer, t in receives]
        wait = self._start([(peer, tensor.cpu()) for peer, tensor in sends], landing)

        def finish() -> None:
            wait()
            for (_, target), (_, landed) in zip(receives, landing):
                if target is not landed:
                    target.copy_(landed)

        return finish

    def _start(self, sends: Transfers, receives: Transfers) -> Wait:
        raise NotImplementedError


class GroupChannel(Channel):
    """A torch process group. With `timeout`, it is our own, which torch.distributed does not know of."""

    thread_safe = True

    def __init__(self, group: dist.ProcessGroup, timeout: Callable[[], float] | None = None) -> None:
        self._group = group
        self._timeout = timeout
        self.rank, self.size = group.rank(), group.size()
        self.direct = timeout is None and bool(devices.carried_directly(group))

    def start(self, sends: Transfers, receives: Transfers) -> Wait:
        if not self.direct or all(tensor.is_cpu for _, tensor in (*sends, *receives)):
            return super().start(sends, receives)
        transfers: list[tuple[Callable[..., dist.Work | None], int, torch.Tensor]] = [
            (dist.isend, *transfer) for transfer in sends
        ]
        transfers += [(dist.irecv, *transfer) for transfer in receives]
        # Pair by pair, with the lower rank sending first, so that it also ends if torch runs them one at a time.
        transfers.sort(key=lambda one: (one[1], (one[0] is dist.isend) != (self.rank < one[1])))
        operations = [
            dist.P2POp(operation, tensor, dist.get_global_rank(self._group, peer), self._group)
            for operation, peer, tensor in transfers
        ]
        with torch.cuda.device_of(transfers[0][2]):  # the script may never have called set_device
            return self._waiter(dist.batch_isend_irecv(operations))

    def _start(self, sends: Transfers, receives: Transfers) -> Wait:
        try:
            # Sends come first, which is a quarter quicker for small messages. gloo holds them until the peer is ready.
            works = [self._group.send([tensor], peer, _TAG) for peer, tensor in sends]
            return self._waiter(works + [self._group.recv([tensor], peer, _TAG) for peer, tensor in receives])
        except RuntimeError as error:
            raise lost(error) from error

    def _waiter(self, works: list[dist.Work]) -> Wait:
        def wait() -> None:
            limit = [] if self._timeout is None else [timedelta(seconds=self._timeout())]
            try:
                for work in works:
                    work.wait(*limit)
            except RuntimeError as error:
                if "Timed out" in str(error):
                    raise ReproError(absence(_CALL, None, "in time")) from error
                raise lost(error) from error

        return wait


class _PolledChannel(Channel):
    def __init__(self, cluster: Cluster) -> None:
        self._transport: Any = cluster.transport
        self.rank, self.size = cluster.rank, cluster.world_size

    def _until(self, done: Callable[[], bool]) -> None:
        if not any(done() for _ in polls(self._transport.timeout, 2e-4)):
            raise ReproError(absence(_CALL, None, f"within {self._transport.timeout:g} s"))


class _MpiChannel(_PolledChannel):
    def _start(self, sends: Transfers, receives: Transfers) -> Wait:
        comm = self._transport.comm
        requests = [comm.Irecv(tensor.numpy(), peer, _TAG) for peer, tensor in receives]
        requests += [comm.Isend(tensor.numpy(), peer, _TAG) for peer, tensor in sends]
        return lambda: self._until(lambda: not requests or type(requests[0]).Testall(requests))


class _HorovodChannel(_PolledChannel):
    """Horovod has no messages between pairs, so each call is an all-to-all."""

    _calls = itertools.count()

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._hvd = importlib.import_module("horovod.torch")
        self._hvd.init()

    def _start(self, sends: Transfers, receives: Transfers) -> Wait:
        sends, receives = (sorted(side, key=lambda transfer: transfer[0]) for side in (sends, receives))
        splits = [0] * self.size
        for peer, tensor in sends:
            splits[peer] += tensor.numel()
        packed = torch.cat([torch.zeros(0, dtype=torch.uint8), *(tensor for _, tensor in sends)])
        name = f"dist_repro.p2p.{next(self._calls) % 512}"
        handle = self._hvd.alltoall_async(packed, torch.tensor(splits, dtype=torch.int32), name)

        def wait() -> None:
            try:
                self._until(lambda: self._hvd.poll(handle))
                received = self._hvd.synchronize(handle)[0]
            except RuntimeError as error:
                raise lost(error) from error
            for (_, tensor), part in zip(receives, received.split([tensor.numel() for _, tensor in receives])):
                tensor.copy_(part)

        return wait


def host_channel(cluster: Cluster) -> Channel:
    transport: Any = cluster.transport
    if cluster.world_size == 1:
        return Channel()
    if cluster.backend == "torch":
        return GroupChannel(transport.group, lambda: transport.timeout)
    if cluster.backend == "mpi":
        return _MpiChannel(cluster)
    if cluster.backend == "horovod":
        return _HorovodChannel(cluster)
    raise ReproError(f"Virtual ranks cannot use the {cluster.backend} backend. Start the job with torchrun or mpirun.")


def device_channel(cluster: Cluster, device: torch.device) -> Channel | None:
    """The user's default group, if it can carry this device's tensors directly, as NCCL can."""
    if cluster.world_size == 1 or not dist.is_initialized() or device.type not in devices.carried_directly():
        return None
    dist.all_reduce(torch.zeros(1, device=device))  # NCCL needs every rank in a group's first call
    assert dist.group.WORLD is not None
    return GroupChannel(dist.group.WORLD)
