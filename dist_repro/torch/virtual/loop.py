"""One `each` loop: the virtual ranks' turns, and the processes' agreement on how it went."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError
from dist_repro.torch.reduction import fsdp_hook
from dist_repro.torch.reduction.all_reduce import Exchange
from dist_repro.torch.virtual import buffers, metrics, trainable
from dist_repro.torch.virtual.buffers import Buffers
from dist_repro.torch.virtual.gradients import Forecast, Gradients
from dist_repro.torch.virtual.shards import ShardedGradients
from dist_repro.torch.virtual.streams import Streams

LEFT_EARLY = (
    "A ranks.each() loop was left early, by break, return or an exception, so some virtual ranks had no turn and "
    "the gradients were dropped. Let the loop finish; `continue` skips one rank's work."
)
UPDATE_INSIDE = (
    "optimizer.step() was called before a ranks.each() loop had finished, with one virtual rank's gradients. Call it "
    "after the loop, and do not leave the loop early."
)
NESTED = "ranks.each() was called before the last such loop had finished. Run the loops one after the other."
NOT_VIRTUAL = (
    "ranks.each() got something other than the batch of a loader with as many virtual ranks. Make the loader with "
    "DataLoader(..., virtual_ranks=ranks.count), and pass its batch unchanged."
)
RESIZED = "A model buffer changed its shape or dtype inside ranks.each(). Register caches with persistent=False."
#: A problem travels as its place in this list.
_PROBLEMS = [None, LEFT_EARLY, UPDATE_INSIDE, NESTED, NOT_VIRTUAL, RESIZED, trainable.SPARSE, fsdp_hook.UNEVEN]


def _larger(into: torch.Tensor, other: torch.Tensor) -> None:
    torch.maximum(into, other, out=into)


class Loop:
    def __init__(
        self,
        cluster: Cluster,
        count: int,
        turns: int,
        gradients: Gradients | ShardedGradients,
        modules: Sequence[torch.nn.Module],
        reports: Exchange,
    ) -> None:
        self._cluster, self._count, self._reports = cluster, count, reports
        self.gradients = gradients
        self._buffers = Buffers(modules, several=turns > 1)
        self._streams = Streams()
        #: Whose turn it is. A stand-in has a number beyond the count.
        self.rank = -1
        self.problem: str | None = None
        self._metrics: dict[int, list[torch.Tensor]] = {}
        self._means: list[torch.Tensor] = []

    def begin_turn(self, rank: int, *, takes_part: bool) -> None:
        if self.rank >= 0:
            self._buffers.rewind()
        self.rank = rank
        if takes_part:
            self._metrics[rank] = []
        self.gradients.begin_turn(rank)
        self._streams.enter(rank)

    def end_turn(self) -> None:
        self._streams.leave(self.rank)
        if not self._buffers.settle():
            self.problem = RESIZED
        elif problem := self.gradients.problem():
            self.problem = problem
        else:
            self.gradients.end_turn(self.rank)

    def record(self, value: torch.Tensor) -> torch.Tensor:
        """The tensor that will hold the mean once the loop has finished."""
        values = self._metrics[self.rank]
        if len(values) == len(self._means):
            self._means.append(torch.full_like(value, torch.nan))
        values.append(value)
        return self._means[len(values) - 1]

    def finish(self) -> Forecast:
        """Collective: reduce the gradients and the metrics. If any process had a problem, it raises that on all."""
        self._streams.close()
        self._buffers.keep_first()
        if self.problem:
            self.gradients.discard()
        stale = self.gradients.send_forecast()
        flags: list[Any] = [bool(self._means), *self.gradients.used, *stale]
        culprit = self.problem and _PROBLEMS.index(self.problem) + len(_PROBLEMS) * self._cluster.rank
        if self._cluster.world_size > 1:
            culprit, *flags = self._share([culprit or 0, *flags])
        if culprit:
            self.gradients.discard()
            process, problem = divmod(culprit, len(_PROBLEMS))
            raise ReproError(f"On process {process}: {_PROBLEMS[problem]}")

        parameters = len(self.gradients.used)
        forecast = self.gradients.finish(flags[1 : 1 + parameters], flags[1 + parameters :])
        if flags[0]:
            for target, mean in zip(self._means, metrics.means(self._cluster, self._count, self._real_metrics)):
                target.copy_(torch.tensor(mean, dtype=target.dtype))
        return forecast

    def _real_metrics(self) -> dict[int, list[torch.Tensor]]:
        return {rank: values for rank, values in self._metrics.items() if rank < self._count}

    def _share(self, numbers: list[int]) -> list[int]:
        """All-reduce `numbers` with MAX, and broadcast process 0's buffers.

        The other processes send zero bytes for their buffers, so the maximum is process 0's.
        """
        report = torch.tensor(numbers, dtype=torch.int32, device="cpu")
        self.gradients.pipeline.add(self._reports.combine(report, _larger), report.device)
        tensors = self._buffers.tensors
        if tensors:
            size = sum(tensor.nbytes for tensor in tensors)
            packed = buffers.pack(tensors) if self._cluster.rank == 0 else report.new_zeros(size, dtype=torch.uint8)
            self.gradients.pipeline.add(self._reports.combine(packed, _larger), packed.device)
        self.gradients.pipeline.finish()
        if tensors and self._cluster.rank != 0:
            buffers.unpack(packed, tensors)
        return report.tolist()
