"""Adds flat tensors across processes in the tree's order, sending the bytes of a ring all-reduce.

Each process collects one slice from the others, adds it up, and sends the result back. Every element is
rounded alone, so nothing depends on slices or buckets. An `Exchange` gives this work as stages, and a `Pipeline`
keeps several exchanges in flight while the backward pass goes on.

Take P processes with L virtual ranks each, and G bytes of gradients. If L is a power of two and equal on all, each
process sends 2G(P-1)/P bytes. For any other L, it sends G(P-1)/P more for each further partial sum that it holds.

If every process talked to every other, each would send 2(P-1) messages for a bucket. So groups of 8 first add among
themselves, and each member then talks only to its counterparts in the other groups. This is recursive halving with
base 8, and changes neither the tree nor the bytes sent. Seven eighths of the bytes move inside the first groups, which
on hosts with 8 GPUs means inside a host. Calculated for a 25 MiB bucket:

    Processes   Groups          Messages from each   Smallest message   Rounds   Rounds of a ring
    1,024       8, 8, 8, 2      44                   25 KiB             8        2,046
    16,384      8, 8, 8, 8, 4   62                   1.6 KiB            10       32,766

Groups need an equal, power-of-two L. An odd factor of P is not split further, so 1,000 processes form groups of 8 and
then 125. Horovod cannot send between two processes, so there each round is one all-to-all.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Callable, NamedTuple

import torch

from dist_repro.cluster import reduction_tree
from dist_repro.torch import devices
from dist_repro.torch.reduction.p2p import Channel, Transfers, Wait

#: Above this many processes, an exchange goes through groups of at most this size. A power of two.
GROUP = 8
#: On the host, P processes exchange pieces of P² times so many bytes: as measured, small enough to be added while
#: still in the cache, and large enough that the price of a message does not show.
_PIECE = 1 << 20
#: Pieces on their way while one is being added.
_AHEAD = 2
#: On a device, a bucket is cut into pieces of this size if it has more than four. DDP's first holds all gradients.
_DEVICE_PIECE = 16 << 20
#: The bytes of the exchange that makes NCCL connect.
_WARM_UP = 4 * _DEVICE_PIECE
#: Slices begin at multiples of so many bytes. NCCL copies byte by byte from an address that is not aligned.
_ALIGNMENT = 128

#: Adds its second argument into its first. It must be commutative.
Combine = Callable[[torch.Tensor, torch.Tensor], object]
#: Starts a transfer at each `next`, and yields what waits for it.
Stages = Iterator[Wait]


def has_sparse_gradients(model: torch.nn.Module) -> bool:
    """Whether a trained embedding makes sparse gradients. An exchange carries only dense ones."""
    embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    return any(isinstance(part, embeddings) and part.sparse and part.weight.requires_grad for part in model.modules())


def prescale(leaf: torch.Tensor, count: int) -> None:
    """Divide float16 before the sum, which could overflow where the mean does not."""
    if leaf.dtype == torch.float16:
        leaf.div_(count)


def postscale(total: torch.Tensor, count: int) -> None:
    """Divide the sums that `prescale` has left alone."""
    if total.dtype != torch.float16:
        total.div_(count)


def _aligned(count: int, like: torch.Tensor) -> int:
    unit = _ALIGNMENT // like.element_size()
    return -(-count // unit) * unit


def split(values: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
    """So many slices of nearly one size, each of which is aligned if `values` is. Some may be empty."""
    return values.tensor_split([_aligned(len(values) * index // count, values) for index in range(1, count)])


class Level(NamedTuple):
    """Processes that add among themselves."""

    members: range
    #: The nodes that each member holds, in a tree of this many leaves.
    nodes: list[list[range]]
    leaves: int


def levels(process: int, processes: int, leaves: int) -> list[Level]:
    """If all shares are one subtree of one size, an aligned group of 2**k processes is a subtree too. So it
    can add first, and each of its members then needs only its peers in the other groups."""
    each, uneven = divmod(leaves, processes)
    if uneven or each & (each - 1):
        shares = (reduction_tree.share(leaves, member, processes) for member in range(processes))
        return [Level(range(processes), [reduction_tree.subtrees(share, leaves) for share in shares], leaves)]
    found, stride = [], 1
    while stride < processes:
        left = processes // stride
        size = left if left <= GROUP or left % 2 else math.gcd(left, GROUP)
        first = process - process // stride % size * stride
        found.append(
            Level(range(first, first + size * stride, stride), [[reduction_tree.leaf(i)] for i in range(size)], size)
        )
        stride *= size
    return found


class Scratch:
    """Buffers for reuse, because fresh memory is slow."""

    def __init__(self) -> None:
        self._free: list[torch.Tensor] = []
        self._largest_need = 0

    def trim(self) -> None:
        """Between backward passes: drop the blocks that are far larger than the last one needed."""
        self._free = [block for block in self._free if block.numel() <= 2 * self._largest_need]
        self._largest_need = 0

    def take_rows(self, rows: int, like: torch.Tensor) -> tuple[Sequence[torch.Tensor], Callable[[], None]]:
        """So many aligned tensors like this flat one, and a function that gives them back."""
        width = _aligned(like.numel(), like)
        size = rows * width * like.element_size()
        if size == 0:
            return [like[:0]] * rows, lambda: None
        self._largest_need = max(self._largest_need, size)
        fitting = [i for i, block in enumerate(self._free) if block.device == like.device and block.numel() >= size]
        if fitting:
            block = self._free.pop(min(fitting, key=lambda index: self._free[index].numel()))
        else:
            del self._free[:1]  # the new block takes the place of one that is too small
            block = torch.empty(size, dtype=torch.uint8, device=like.device)
        table = block[:size].view(like.dtype).view(rows, width)
        return table[:, : like.numel()].unbind(), lambda: self._free.append(block)


class _Running(NamedTuple):
    stages: Stages
    wait: Wait
    stream: torch.cuda.Stream | None


@functools.cache
def _worker(pid: int) -> SimpleQueue[Callable[[], None]]:
    """One thread for all pipelines, so that transfers start in the same order on every process.

    It is a daemon, unlike an executor's, because waiting for a dead peer must not keep the process alive.
    """
    tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    threading.Thread(target=serve, name="dist_repro reduction", daemon=True).start()
    return tasks


class Pipeline:
    """Each exchange moves on one stage whenever another is added, an order that timing cannot change.

    With `background`, that happens on another thread, so a slower peer does not stall this backward pass.
    On a GPU a CUDA stream of its own does that job, since waiting for NCCL only makes the current stream wait.
    """

    def __init__(self, *, background: bool) -> None:
        self._submit = _worker(os.getpid()).put if background else lambda task: task()
        self._running: list[_Running] = []
        self._devices: set[torch.device] = set()
        self._error: Exception | None = None

    def add(self, stages: Stages, device: torch.device) -> None:
        """The exchange sees what has been queued on that device so far. Leave its tensors alone until `finish`."""
        if (stream := devices.side_stream(device)) is not None:
            stream.wait_stream(devices.current_stream(device))
            self._devices.add(device)
        self._submit(lambda: self._advance(_Running(stages, lambda: None, stream)))

    def finish(self) -> None:
        done = threading.Event()

        def drain() -> None:
            while self._running:
                self._advance()
            done.set()

        self._submit(drain)
        done.wait()  # the channels have their own timeouts
        while self._devices:
            device = self._devices.pop()
            devices.current_stream(device).wait_stream(devices.side_stream(device))
        if self._error is not None:
            raise self._error

    def _advance(self, *new: _Running) -> None:
        running, self._running = [*self._running, *new], []
        if self._error is not None:
            return
        try:
            for stages, wait, stream in running:
                with nullcontext() if stream is None else torch.cuda.stream(stream):
                    wait()
                    if (following := next(stages, None)) is not None:
                        self._running.append(_Running(stages, following, stream))
        except Exception as error:
            self._error, self._running = error, []


class Exchange:
    """One process's part in adding tensors over a channel, in a tree of so many leaves."""

    def __init__(self, channel: Channel, leaves: int) -> None:
        self._channel = channel
        self.leaves = leaves
        #: What a sum is divided by.
        self.divisor = leaves
        self._levels = levels(channel.rank, channel.size, leaves)
        self.scratch = Scratch()

    def pipeline(self, *, on_host: bool) -> Pipeline:
        return Pipeline(background=on_host and self._channel.thread_safe)

    def warm_up(self, device: torch.device) -> None:
        """Collective: make one large transfer with each peer.

        NCCL allocates gigabytes at a pair's first one. In a backward pass, torch's cache may have left it none.
        """
        if device.type == "cpu" or not self._channel.direct:
            return
        pipeline, values = self.pipeline(on_host=False), torch.zeros(_WARM_UP, dtype=torch.uint8, device=device)
        pipeline.add(self._greetings(values), device)
        pipeline.finish()

    def _greetings(self, values: torch.Tensor) -> Stages:
        for level in self._levels:
            slices = dict(zip(level.members, split(values, len(level.members))))
            own = slices.pop(self._channel.rank)
            yield self._start([(peer, own) for peer in slices], list(slices.items()))

    def mean(self, rows: Sequence[torch.Tensor]) -> Stages:
        """`rows` are the sums of this process's subtrees. The last one becomes the mean of all leaves."""
        return self._reduce(rows, torch.Tensor.add_, lambda total: postscale(total, self.divisor))

    def average(self, values: torch.Tensor) -> Stages:
        """With one leaf for each process: these values become their mean."""
        prescale(values, self.divisor)
        count = math.ceil(values.nbytes / (_PIECE * self.leaves**2 if values.is_cpu else _DEVICE_PIECE))
        count = count if values.is_cpu or count > 4 else 1
        return self._streamed(split(values, count)) if count > 1 and self._levels else self.mean([values])

    def _streamed(self, pieces: Sequence[torch.Tensor]) -> Stages:
        """One long stage, in which the channel is never left idle: no piece's way back is waited for until the end."""
        starting = ((stages := self.mean([piece]), next(stages)) for piece in pieces)
        started, returning = deque(itertools.islice(starting, _AHEAD)), []
        while started:
            started.extend(itertools.islice(starting, 1))
            stages, wait = started.popleft()
            for _ in range(2 * len(self._levels) - 1):
                wait()
                wait = next(stages)
            returning.append(wait)

        def wait_for_all() -> None:
            for wait in returning:
                wait()

        yield wait_for_all

    def combine(self, values: torch.Tensor, combine: Combine) -> Stages:
        """With one leaf for each process: these values become the combination of all leaves."""
        return self._reduce([values], combine, lambda total: None)

    def _start(self, sends: Transfers, receives: Transfers) -> Wait:
        # As bytes, because not every backend carries every dtype.
        sides = ([(peer, t.view(torch.uint8)) for peer, t in side if t.numel()] for side in (sends, receives))
        return self._channel.start(*sides)

    def _reduce(self, rows: Sequence[torch.Tensor], combine: Combine, finish: Callable[[torch.Tensor], None]) -> Stages:
        me = self._channel.rank
        way_back = []
        for level in self._levels:
            sliced = [dict(zip(level.members, split(row, len(level.members)))) for row in rows]
            yield from self._collect(level, sliced, combine)
            way_back.append(sliced[-1])
            rows = [sliced[-1][me]]
        finish(rows[-1])
        for slices in reversed(way_back):
            theirs = [(peer, part) for peer, part in slices.items() if peer != me]
            yield self._start([(peer, slices[me]) for peer, _ in theirs], theirs)

    def _collect(self, level: Level, sliced: list[dict[int, torch.Tensor]], combine: Combine) -> Stages:
        me = self._channel.rank
        result = sliced[-1][me]
        senders = [peer for peer, nodes in zip(level.members, level.nodes) if peer != me for _ in nodes]
        landing, give_back = self.scratch.take_rows(len(senders), result)
        receives = list(zip(senders, landing))
        yield self._start([(peer, row[peer]) for peer in level.members if peer != me for row in sliced], receives)

        def add(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            into, other = (right, left) if right is result else (left, right)
            combine(into, other)
            return into

        ours, theirs = (row[me] for row in sliced), (tensor for _, tensor in receives)
        values = (
            (node, next(ours if peer == me else theirs))
            for peer, nodes in zip(level.members, level.nodes)
            for node in nodes
        )
        reduction_tree.total(values, level.leaves, add)
        give_back()
