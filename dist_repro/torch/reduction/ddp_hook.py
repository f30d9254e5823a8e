"""A DDP communication hook whose result does not depend on buckets or on the network.

DDP regroups its buckets after the first step, and an all-reduce adds in an order that depends on an
element's place in the bucket. So on 3 or more ranks, a resumed run's first step has other bits.

Gradients are added in their own dtype, and float16 is divided first, so that it cannot overflow. From the second step
on, the hook needs at most two buckets of scratch memory. `join` works as in stock DDP. A copy of a model is not pinned.
"""

from __future__ import annotations

import weakref

import torch
from torch.nn.parallel import DistributedDataParallel

from dist_repro.errors import ReproError
from dist_repro.torch import private
from dist_repro.torch.reduction import fsdp_hook
from dist_repro.torch.reduction.all_reduce import Exchange, has_sparse_gradients
from dist_repro.torch.reduction.p2p import GroupChannel
from dist_repro.torch.wrappers import uncompiled

#: The widest load of CUDA's reductions.
_VECTOR_BYTES = 32

_pinned: weakref.WeakKeyDictionary[DistributedDataParallel, _Reducer] = weakref.WeakKeyDictionary()


class _Reducer:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        channel = GroupChannel(ddp.process_group)
        self._exchange = Exchange(channel, channel.size)
        # With this option DDP may never hand over the last bucket, so nothing can wait for it.
        self._overlap = not getattr(ddp, "skip_all_reduce_unused_params", False)
        self._on_host = ddp.device_type == "cpu"
        self._pipeline = self._exchange.pipeline(on_host=self._on_host)
        self._pending: list[tuple[torch.futures.Future[torch.Tensor], torch.Tensor]] = []
        self._ddp = weakref.ref(ddp)
        self._bucket_views = ddp.gradient_as_bucket_view
        self._warm = False

    def warm_up(self, device: torch.device) -> None:
        if not self._warm:
            self._warm = True
            self._exchange.warm_up(device)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """DDP lists its hooks, but a copy of it gets a new reducer that has none, and so needs none of this."""
        return type(None), ()

    def _active_ranks(self, device: torch.device) -> int | None:
        """Collective. Inside `join`, a rank that has run out of batches calls the hook outside any backward pass."""
        ddp = self._ddp()
        if ddp is None or not private.divides_by_active_ranks(ddp):
            return None
        count = torch.tensor([int(private.is_in_backward())], device=device)
        torch.distributed.all_reduce(count, group=ddp.process_group)
        return int(count)

    def _align_gradients(self) -> None:
        """CUDA adds up a norm in an order that depends on the address, and a view's changes when DDP regroups."""
        for parameter in ddp.parameters() if (ddp := self._ddp()) is not None else ():
            if parameter.grad is not None and parameter.grad.data_ptr() % _VECTOR_BYTES:
                parameter.grad = parameter.grad.clone()

    def reduce(self, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer()
        if buffer.is_sparse:
            raise _sparse()
        if bucket.index() == 0:  # a backward pass that raised may have left some
            self._pipeline, self._pending = self._exchange.pipeline(on_host=self._on_host), []
            self._exchange.scratch.trim()
            if self._bucket_views and private.is_in_backward():
                # DDP points the gradients at their buckets in a callback that it has yet to queue, so wait two turns.
                private.after_backward(lambda: private.after_backward(self._align_gradients))
            self._exchange.divisor = self._active_ranks(buffer.device) or self._exchange.leaves
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(
            devices=[] if buffer.is_cpu else [buffer.device]
        )
        self._pending.append((future, buffer))
        self._pipeline.add(self._exchange.average(buffer), buffer.device)
        if bucket.is_last() or not self._overlap:
            self._pipeline.finish()
            while self._pending:
                waiting, mean = self._pending.pop(0)
                waiting.set_result(mean)
        return future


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


def pin_reduction(ddp: torch.nn.Module) -> None:
    """Make a DDP or FSDP2 model average its gradients in a fixed binary tree over ranks. Call it on every rank."""
    ddp = uncompiled(ddp)
    if isinstance(ddp, torch.nn.Module) and not isinstance(ddp, DistributedDataParallel) and fsdp_hook.pin(ddp):
        return
    if not isinstance(ddp, DistributedDataParallel):
        raise ReproError(
            f"pin_reduction got a {type(ddp).__name__}. Pass the model after wrapping it in DistributedDataParallel, "
            "or after fully_shard."
        )
    pin(ddp)
    warm_up(ddp)


def warm_up(ddp: DistributedDataParallel) -> None:
    """Connect a pinned model to its peers. The first call is collective."""
    if is_pinned(ddp):
        _pinned[ddp].warm_up(next(ddp.parameters()).device)


def pin(ddp: DistributedDataParallel) -> None:
    """Register the hook. This is not collective, so that a failure on another rank can still be heard."""
    if is_pinned(ddp):
        return
    if private.has_comm_hook(ddp):
        raise ReproError(
            "This DDP model already has a communication hook, and DDP allows only one. Remove that hook, "
            "or keep it and do without the pinned reduction."
        )
    if has_sparse_gradients(ddp):
        raise _sparse()
    ddp.register_comm_hook(reducer := _Reducer(ddp), _pinned_reduction)
    _pinned[ddp] = reducer
