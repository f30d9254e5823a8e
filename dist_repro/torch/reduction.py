"""A DDP communication hook whose result does not depend on buckets or on the network.

DDP regroups its buckets after the first step, and an all-reduce adds in an order that depends on an
element's place in the bucket. So on 3 or more ranks, a resumed run's first step has other bits.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from dist_repro.errors import ReproError
from dist_repro.torch import tree

_pinned: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


@dataclass
class _Exchange:
    """One bucket on its way."""

    buffer: torch.Tensor
    future: Any
    #: The transfer in flight.
    work: Any = None
    #: This rank's slice of every rank's bucket, until it has been added up.
    rows: torch.Tensor | None = None


class _Reducer:
    """Each rank collects one slice from all ranks, adds it up in the tree, and sends the mean to all.

    That is as many bytes as a ring all-reduce. A bucket's second half starts when the next bucket is ready,
    so transfers overlap the backward pass while every rank issues them in the same order.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._group = ddp.process_group
        self._size = self._group.size()
        self._rank = self._group.rank()
        # With this option DDP may never hand over the last bucket, so nothing can wait for it.
        self._overlap = not getattr(ddp, "skip_all_reduce_unused_params", False)
        self._pending: list[_Exchange] = []
        #: Reused, because deterministic mode fills each new tensor.
        self._scratch: dict[int, torch.Tensor] = {}

    def reduce(self, bucket: Any) -> Any:
        buffer = bucket.buffer()
        if buffer.is_sparse:
            raise _sparse()
        if bucket.index() == 0:
            self._pending.clear()  # left by a backward pass that raised
        devices = [] if buffer.device.type == "cpu" else [buffer.device]
        exchange = _Exchange(buffer, torch.futures.Future(devices=devices))
        if self._pending:
            self._add_up(self._pending[-1])
        self._start(exchange, bucket.index())
        self._pending.append(exchange)
        if bucket.is_last() or not self._overlap:
            self._add_up(exchange)
            for done in self._pending:
                done.work.wait()
                done.future.set_result(done.buffer)
            self._pending.clear()
        return exchange.future

    def _slices(self, buffer: torch.Tensor) -> tuple[list[int], list[int]]:
        """The bytes of each rank's slice, and of this rank's slice once for each rank."""
        each, extra = divmod(buffer.numel(), self._size)
        sizes = [(each + (rank < extra)) * buffer.element_size() for rank in range(self._size)]
        return sizes, [sizes[self._rank]] * self._size

    def _start(self, exchange: _Exchange, index: int) -> None:
        buffer = exchange.buffer
        tree.prescale(buffer, self._size)
        theirs, mine = self._slices(buffer)
        scratch = self._scratch.get(index)
        if scratch is None or scratch.numel() != sum(mine) or scratch.device != buffer.device:
            scratch = self._scratch[index] = torch.empty(sum(mine), dtype=torch.uint8, device=buffer.device)
        exchange.rows = scratch
        # As bytes, because not every backend carries every dtype.
        exchange.work = dist.all_to_all_single(
            scratch, buffer.view(torch.uint8), mine, theirs, group=self._group, async_op=True
        )

    def _add_up(self, exchange: _Exchange) -> None:
        buffer, scratch = exchange.buffer, exchange.rows
        assert scratch is not None
        exchange.work.wait()
        if scratch.numel():
            rows = scratch.view(buffer.dtype).view(self._size, -1)
            rows[1:] = tree.mean(rows.unbind(), self._size)
        theirs, mine = self._slices(buffer)
        exchange.work = dist.all_to_all_single(
            buffer.view(torch.uint8), scratch, theirs, mine, group=self._group, async_op=True
        )


# DDP inspects the hook: it must be a plain function, with a parameter named `bucket` and no annotations.
def _pinned_reduction(reducer, bucket):  # type: ignore[no-untyped-def]
    return reducer.reduce(bucket)


def _sparse() -> ReproError:
    return ReproError(
        "The pinned reduction does not take sparse gradients. Build embeddings with sparse=False, or pass "
        "Run(..., pin=False), which gives up exact resumes on 3 or more ranks."
    )


def is_pinned(ddp: DistributedDataParallel) -> bool:
    return ddp in _pinned


def has_hook(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._get_ddp_logging_data().get("comm_hook"))


def pin_reduction(ddp: torch.nn.Module) -> None:
    """Make a DDP model average its gradients in a fixed binary tree over ranks. Call it on every rank."""
    ddp = getattr(ddp, "_orig_mod", ddp)  # torch.compile's wrapper
    if not isinstance(ddp, DistributedDataParallel):
        raise ReproError(
            f"pin_reduction got a {type(ddp).__name__}. Pass the model after wrapping it in DistributedDataParallel."
        )
    if is_pinned(ddp):
        return
    if has_hook(ddp):
        raise ReproError(
            "This DDP model already has a communication hook, and DDP allows only one. Remove that hook, "
            "or keep it and do without the pinned reduction."
        )
    embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
    if any(isinstance(m, embeddings) and m.sparse and m.weight.requires_grad for m in ddp.modules()):
        raise _sparse()
    ddp.register_comm_hook(_Reducer(ddp), _pinned_reduction)
    _pinned.add(ddp)
