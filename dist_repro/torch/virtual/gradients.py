"""Turns the gradients of one loop's virtual ranks into their mean over all processes.

With L virtual ranks, a process holds up to log2(L) + 2 more copies of the gradients than plain accumulation does: the
partial sums, a copy to send from, and a few buckets of scratch. Gradients that are not None when the loop begins cost
one more copy. A process whose ranks start and end inside large subtrees can hold up to 2 log2(L) partial sums, which
never happens when L is a power of two and equal on all processes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple, Optional

import torch

from dist_repro.cluster import reduction_tree
from dist_repro.errors import ReproError
from dist_repro.torch import checksums, devices, foreach, private
from dist_repro.torch.reduction import fsdp_hook
from dist_repro.torch.reduction.all_reduce import Exchange, Pipeline, Stages, postscale, prescale
from dist_repro.torch.virtual import trainable

#: The bounds of a bucket's bytes.
_SMALLEST, _LARGEST = 4 << 20, 25 << 20
#: Scratch memory is a few buckets, so a model is cut into at least about this many.
_PARTS = 8

#: One gradient for each parameter. None stands for zeros.
Sum = list[Optional[torch.Tensor]]
#: A gradient's id and its count of changes in place, which together identify its values.
_Version = Optional[tuple[int, int]]


class Bucket:
    """Parameters whose gradients are sent in one flat buffer."""

    def __init__(self, indices: list[int], parameters: list[torch.Tensor]) -> None:
        self.indices = indices
        self._parameters = parameters
        self._sizes = [parameter.numel() for parameter in parameters]

    @functools.cached_property
    def flat(self) -> torch.Tensor:
        """The buffer. It is made on first use, so that a single process never pays for it."""
        return self._parameters[0].new_zeros(sum(self._sizes))

    @functools.cached_property
    def views(self) -> list[torch.Tensor]:
        return self.shape(self.flat)

    def shape(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return [part.view(parameter.shape) for part, parameter in zip(flat.split(self._sizes), self._parameters)]


def make_buckets(parameters: Sequence[torch.Tensor]) -> list[Bucket]:
    """Make the buckets. The last parameters come first, which is about the order of a backward pass."""
    sizes = [parameter.numel() * parameter.element_size() for parameter in parameters]
    limit = min(_LARGEST, max(_SMALLEST, sum(sizes) // _PARTS))
    groups: list[list[int]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    for index in reversed(range(len(parameters))):
        kind = parameters[index].dtype, parameters[index].device
        indices, size = filling.get(kind, ([], 0))
        if not indices or size + sizes[index] > limit:
            indices, size = [], 0
            groups.append(indices)
        indices.append(index)
        filling[kind] = indices, size + sizes[index]
    return [Bucket(indices, [parameters[index] for index in indices]) for indices in groups]


def _add(left: Sum, right: Sum) -> Sum:
    """The two sums added, in the memory of the left where it has any."""
    sums = [other if one is None else one for one, other in zip(left, right)]
    foreach.add((one, other) for one, other in zip(left, right) if one is not None and other is not None)
    for total, one, other in zip(sums, left, right):
        if total is not None and (one is None or other is None):
            total.add_(0)  # it turns -0.0 into 0.0, as the zeros in DDP's buckets would
    return sums


def _version(gradient: torch.Tensor | None) -> _Version:
    return None if gradient is None else (id(gradient), private.version(gradient))


class Forecast(NamedTuple):
    """What a loop is expected to do, going by an earlier one. A wrong forecast costs time, never bits."""

    #: The buckets to send without asking. Equal on all processes.
    buckets: tuple[int, ...] = ()
    #: How many backward passes reach each parameter in this process's last turn. None: send nothing early.
    passes: list[int] | None = None


class Gradients:
    """Each virtual rank's turn starts from the gradients that were there before the loop, as a DDP rank would.

    Finished turns are folded into subtrees in place. The last turn's gradients are sent during its backward
    pass, from copies, so that a bucket can be sent again if the turn goes on to change them.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        buckets: Sequence[Bucket],
        ranks: range,
        count: int,
        exchange: Exchange | None,
        forecast: Forecast,
    ) -> None:
        self._parameters, self._buckets, self._ranks, self._count = parameters, buckets, ranks, count
        self._exchange, self._forecast = exchange, forecast
        on_host = all(parameter.is_cpu for parameter in parameters)
        self.pipeline = exchange.pipeline(on_host=on_host) if exchange else Pipeline(background=False)
        self._before: Sum = [parameter.grad for parameter in parameters]
        self._adder: reduction_tree.Adder[Sum] = reduction_tree.Adder(count, _add)
        self._earlier_subtrees = len(reduction_tree.subtrees(ranks, count)) - 1
        self.used = [False] * len(parameters)
        self._passes = [0] * len(parameters)
        #: The gradients that the turn in progress began with, and what identifies their values then.
        self._given: Sum = []
        self._versions: list[_Version] = []
        #: Whether the loop's body changed gradients after their last backward pass.
        self._rewritten = False
        self._sending_early = False
        self._unsent = list(forecast.buckets)
        #: For each bucket sent early, its gradients and what identifies their values then.
        self._sent: dict[int, tuple[Sum, list[_Version], torch.Tensor]] = {}

    def _current(self) -> Sum:
        return [parameter.grad for parameter in self._parameters]

    def begin_turn(self, rank: int) -> None:
        last = rank == self._ranks[-1]
        for parameter, before in zip(self._parameters, self._before):
            if before is not None or parameter.grad is not None:
                parameter.grad = before if last or before is None else before.detach().clone()
        self._given = self._current()  # held, so that no id is reused
        self._versions = list(map(_version, self._given))
        self._sending_early = last and self._exchange is not None and self._forecast.passes is not None
        self._passes = [0] * len(self._parameters)

    def set_aside(self) -> None:
        """Keep the coming backward passes out of the sums, until the next `begin_turn`."""
        self._sending_early = False
        for parameter, before, version in zip(self._parameters, self._before, self._versions):
            if before is not None and parameter.grad is before and _version(before) != version:
                raise ReproError(
                    "Gradients are accumulating, and a collective call follows the backward pass, so this turn cannot "
                    "be taken again. Make that call before the backward pass."
                )
            parameter.grad = None

    def on_backward(self, index: int) -> None:
        self._passes[index] += 1
        expected = self._forecast.passes
        while self._sending_early and self._unsent and expected is not None:
            bucket = self._buckets[self._unsent[0]]
            if any(self._passes[member] < expected[member] for member in bucket.indices):
                break
            gradients = [self._parameters[member].grad for member in bucket.indices]
            self._sent[self._unsent[0]] = gradients, list(map(_version, gradients)), _probe(gradients, bucket)
            self._send(self._unsent.pop(0))

    def problem(self) -> str | None:
        """What is wrong with the turn that is ending, if anything."""
        sparse = any(gradient is not None and gradient.is_sparse for gradient in self._current())
        return trainable.SPARSE if sparse else None

    @torch.no_grad()
    def end_turn(self, rank: int) -> None:
        self._sending_early = False
        gradients = self._current()
        for index, gradient in enumerate(gradients):
            self.used[index] |= gradient is not None and _version(gradient) != self._versions[index]
        self._given = []
        if rank != self._ranks[-1]:
            self._push(rank, list(gradients))
            self._own_what_is_held(gradients)

    def _own_what_is_held(self, gradients: Sum) -> None:
        """Copy each gradient that the tree still holds, because a CUDA graph hands out the same memory in each turn."""
        _, held = self._adder.stack[-1]
        for index, parameter in enumerate(self._parameters):
            gradient, gradients[index] = gradients[index], None
            if gradient is not None and held[index] is gradient:
                parameter.grad, held[index] = None, gradient.clone()

    def _push(self, rank: int, gradients: Sum) -> None:
        for gradient in gradients:
            if gradient is not None:
                prescale(gradient, self._count)
        self._adder.push(reduction_tree.leaf(rank), gradients)

    def discard(self) -> None:
        """Drop all gradients after a failure, so that no optimizer can apply what only this process has."""
        self._sending_early = False
        self._sent.clear()
        for parameter in self._parameters:
            parameter.grad = None

    def send_forecast(self) -> list[bool]:
        """Send the rest of what the other processes expect. Returns which buckets have changed since being sent."""
        stale = [False] * len(self._buckets)
        same_sums = {}
        for number, (_, versions, probe) in self._sent.items():
            bucket = self._buckets[number]
            now = [self._parameters[member].grad for member in bucket.indices]
            stale[number] = versions != list(map(_version, now))
            if not stale[number]:
                same_sums[number] = (probe == _probe(now, bucket)).all().to(self._buckets[0].flat.device)
        if same_sums:  # read together, so that the host waits for the device only once
            for number, same in zip(same_sums, torch.stack(list(same_sums.values())).tolist()):
                stale[number] = not same
        while self._unsent:
            self._send(self._unsent.pop(0))
        self._rewritten = any(stale) and self._passes == self._forecast.passes
        return stale

    @torch.no_grad()
    def finish(self, used: Sequence[int], stale: Sequence[int]) -> Forecast:
        """Given what all processes report, put the means in place. Unused parameters keep their gradients."""
        if self._exchange is None:
            self._finish_alone(used)
            return Forecast()
        needed = [number for number, bucket in enumerate(self._buckets) if any(used[i] for i in bucket.indices)]
        for number in needed:
            if stale[number] or number not in self._forecast.buckets:
                self._send(number)
        self.pipeline.finish()
        means = [pair for n in needed for pair in zip(self._buckets[n].indices, self._buckets[n].views)]
        foreach.copy((_gradient_of(self._parameters[index]), mean) for index, mean in means if used[index])
        # A body that edits its gradients after the backward pass would have everything sent twice.
        edits = self._rewritten or (self._forecast.passes is None and bool(self._forecast.buckets))
        return Forecast(tuple(needed), None if edits else self._passes)

    def _finish_alone(self, used: Sequence[int]) -> None:
        self._push(self._ranks[-1], [gradient if wanted else None for gradient, wanted in zip(self._current(), used)])
        ((_, totals),) = self._adder.stack
        for parameter, total, wanted in zip(self._parameters, totals, used):
            if wanted and total is not None:
                postscale(total, self._count)
                parameter.grad = total

    @torch.no_grad()
    def _send(self, number: int) -> None:
        bucket = self._buckets[number]
        sums = [value for _, value in self._adder.stack]
        whole = len(sums) - self._adder.partners(reduction_tree.leaf(self._ranks[-1]))
        _fill(bucket.views, [self._parameters[index].grad for index in bucket.indices])
        prescale(bucket.flat, self._count)
        for partner in reversed(sums[whole:]):
            _add(list(bucket.views), [partner[index] for index in bucket.indices])
        self.pipeline.add(self._stages(bucket, sums[:whole]), bucket.flat.device)

    def _stages(self, bucket: Bucket, earlier: list[Sum]) -> Stages:
        assert self._exchange is not None
        # A loop that failed may not have made all its subtrees. The others still expect as many rows.
        expected = self._earlier_subtrees
        zeros: Sum = [None] * len(self._parameters)
        earlier = (earlier + [zeros] * expected)[:expected]
        rows, give_back = self._exchange.scratch.take_rows(expected, bucket.flat)
        for row, subtree in zip(rows, earlier):
            _fill(bucket.shape(row), [subtree[index] for index in bucket.indices])
        stages = self._exchange.mean([*rows, bucket.flat])
        yield next(stages)
        following = next(stages)  # the rows have been added by now
        give_back()
        yield following
        yield from stages


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _fill(views: Sequence[torch.Tensor], gradients: Sum) -> None:
    pairs = []
    for view, gradient in zip(views, gradients):
        if gradient is None or gradient.is_sparse:  # sparse ones are refused when the turn ends
            view.zero_()
        else:
            pairs.append((view, gradient))
    foreach.copy(pairs)


@torch.no_grad()
def _probe(gradients: Sum, bucket: Bucket) -> torch.Tensor:
    """Sums of the gradients, which show edits through `.data`. Those leave a tensor's version alone."""
    dense = [one for one in gradients if one is not None and not one.is_sparse and one.numel()]
    if dense and devices.is_gpu(bucket.flat):
        return torch.cat([sums for _, sums in checksums.many_column_sums(dense)])
    return torch.stack([bucket.flat.new_zeros(()), *(gradient.sum() for gradient in dense)]).view(torch.uint8)


class ShardedGradients:
    """As `Gradients`, for a sharded model. The reducers do the work, during each turn's backward pass."""

    def __init__(
        self, reducers: Sequence[fsdp_hook.Reducer], parameters: Sequence[torch.Tensor], count: int, turns: int
    ) -> None:
        self._reducers, self._parameters, self._count, self._turns, self._round = reducers, parameters, count, turns, 0
        self._had_none = [parameter.grad is None for parameter in parameters]
        self.pipeline = Pipeline(background=False)
        self.used: list[bool] = []

    def begin_turn(self, rank: int) -> None:
        """A rank beyond the count is a stand-in."""
        if not self._round:
            self.discard()
        for reducer in self._reducers:
            reducer.begin(fsdp_hook.Round(self._round, self._count, idle=rank >= self._count))

    def set_aside(self) -> None:
        """Forget the first round so far. It is not the last, so FSDP has been given nothing of it."""
        self.begin_turn(self._count)

    def on_backward(self, index: int) -> None:
        """Drop a gradient from before the last round. FSDP has only been given -0.0, which is not worth its memory."""
        if self._round + 1 < self._turns and self._had_none[index]:
            self._parameters[index].grad = None

    def problem(self) -> str | None:
        return None if all(reducer.is_even() for reducer in self._reducers) else fsdp_hook.UNEVEN

    def end_turn(self, rank: int) -> None:
        self._round += 1

    def discard(self) -> None:
        """Reset the reducers. Until the last round, the parameters' gradients are as they were before the loop."""
        for reducer in self._reducers:
            reducer.reset()

    def send_forecast(self) -> list[bool]:
        return []

    def finish(self, used: Sequence[int], stale: Sequence[int]) -> Forecast:
        self.discard()
        return Forecast()
