"""One `each` loop: the virtual ranks' turns with their batches, streams and metrics, and how the processes end it."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Callable

import torch

from dist_repro.cluster import reduction_tree
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.process import steps
from dist_repro.rng import derivations, global_generators
from dist_repro.rng.global_generators import counters
from dist_repro.torch.reduction import fsdp_hook
from dist_repro.torch.reduction.all_reduce import Exchange
from dist_repro.torch.virtual import buffers, trainable
from dist_repro.torch.virtual.buffers import Buffers
from dist_repro.torch.virtual.gradients import Forecast, Gradients, ShardedGradients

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
#: Loops between steps are counted among the entries of `shared`, because those are saved. No user's group is negative.
_BETWEEN_STEPS = ("each", -1)

#: A process's virtual ranks, each with its metrics: whether one is float64, and its number or nested lists.
_Reported = list[tuple[int, list[tuple[bool, object]]]]


class VirtualBatch:
    """The batches of this process's virtual ranks, for `VirtualRanks.each`."""

    def __init__(self, count: int, by_rank: Mapping[int, object]) -> None:
        self.count = count
        #: With pad=False, the last ranks may have none.
        self.by_rank = by_rank

    def __iter__(self) -> Iterator[object]:
        raise ReproError(
            "This holds the batches of several virtual ranks. Take them with `for x, y in ranks.each(batch):`."
        )


class _Streams:
    """Gives each virtual rank the stream that a process of that rank would have."""

    def __init__(self) -> None:
        seed = current().seed
        self._step = steps.current()
        if self._step is not None:
            self._key_of = functools.partial(derivations.step, seed, counters.step)
        else:
            loop = counters.entries[_BETWEEN_STEPS]
            counters.entries[_BETWEEN_STEPS] += 1
            self._key_of = functools.partial(derivations.turn_between_steps, seed, counters.step, loop)
        self._outer = global_generators.capture()
        self._entries = self._entries_after = counters.entries

    def enter(self, rank: int) -> None:
        """Put the generators on a virtual rank's stream. Within one step, it goes on where the last loop left it."""
        counters.entries = self._entries.copy()
        if self._step is not None:
            self._step.virtual_rank = rank
        if self._step is not None and rank in self._step.paused_streams:
            global_generators.restore(self._step.paused_streams[rank])
        else:
            global_generators.rekey(self._key_of(rank))

    def leave(self, rank: int) -> None:
        if self._step is not None:
            for notify in self._step.after_turn:
                notify()
            self._step.virtual_rank = None
            self._step.paused_streams[rank] = global_generators.capture()
        if self._entries_after is self._entries:
            self._entries_after = counters.entries

    def close(self) -> None:
        if self._step is not None:
            self._step.virtual_rank = None
        counters.entries = self._entries_after
        global_generators.restore(self._outer)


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
        self._buffers = Buffers(modules, several=count > cluster.world_size)
        self._streams = _Streams()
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

    def rehearse(self, rank: int) -> None:
        """Give up the first turn so far. What follows is on this rank's stream, but leaves no trace."""
        self._buffers.start_over()
        self.gradients.set_aside()
        self._streams.enter(rank)
        if step := steps.current():
            step.virtual_rank = self._count  # as for a stand-in

    def retake(self) -> None:
        """After rehearsals, begin the first turn again."""
        self._buffers.start_over()
        self.gradients.begin_turn(self.rank)
        self._streams.enter(self.rank)
        for forget in step.on_retake if (step := steps.current()) else ():
            forget()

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
        flags: list[int] = [bool(self._means), *self.gradients.used, *stale]
        culprit = _PROBLEMS.index(self.problem) + len(_PROBLEMS) * self._cluster.rank if self.problem else 0
        if self._cluster.world_size > 1:
            culprit, *flags = self._share([culprit, *flags])
        if culprit:
            self.gradients.discard()
            process, problem = divmod(culprit, len(_PROBLEMS))
            raise ReproError(f"On process {process}: {_PROBLEMS[problem]}")

        parameters = len(self.gradients.used)
        forecast = self.gradients.finish(flags[1 : 1 + parameters], flags[1 + parameters :])
        if flags[0]:
            for target, mean in zip(self._means, means(self._cluster, self._count, self._real_metrics)):
                target.copy_(torch.tensor(mean, dtype=target.dtype))
        return forecast

    def _real_metrics(self) -> dict[int, list[torch.Tensor]]:
        return {rank: values for rank, values in self._metrics.items() if rank < self._count}

    def _share(self, flags: list[int]) -> list[int]:
        """All-reduce `flags` with MAX, and broadcast process 0's buffers.

        The other processes send zero bytes for their buffers, so the maximum is process 0's.
        """
        report = torch.tensor(flags, dtype=torch.int32, device="cpu")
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


def as_metric(value: object) -> torch.Tensor:
    """A copy to be averaged: in float32 for a float tensor of up to 32 bits, and in float64 for anything else."""
    if isinstance(value, torch.Tensor) and not value.is_complex():
        narrow = value.is_floating_point() and value.dtype != torch.float64
        return value.detach().to(torch.float32 if narrow else torch.float64, copy=True)
    if isinstance(value, numbers.Real):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    raise ReproError(f"ranks.mean() got a {type(value).__name__}. Pass a real number or a tensor.")


def means(cluster: Cluster, count: int, by_rank: Callable[[], Mapping[int, list[torch.Tensor]]]) -> list[object]:
    """Collective. `by_rank()` maps this process's virtual ranks to their values, and the result has the mean of
    all first values, of all second ones, and so on, as nested lists."""

    def propose() -> _Reported:
        return [(rank, [(v.dtype == torch.float64, v.tolist()) for v in values]) for rank, values in by_rank().items()]

    def decide(by_process: list[_Reported]) -> list[object]:
        given = {
            rank: [torch.tensor(v, dtype=torch.float64 if wide else torch.float32, device="cpu") for wide, v in values]
            for ranks in by_process
            for rank, values in ranks
        }
        if len({tuple((value.dtype, value.shape) for value in values) for values in given.values()}) != 1:
            raise ReproError(
                "The virtual ranks gave ranks.mean() different numbers, shapes or dtypes of values. Call it "
                "equally often, with the same sort of value, in every rank's turn."
            )
        results: list[object] = []
        for index, first in enumerate(next(iter(given.values()))):
            leaves = (
                (reduction_tree.leaf(r), given[r][index] if r in given else torch.zeros_like(first))
                for r in range(count)
            )
            results.append((reduction_tree.total(leaves, count, torch.add) / len(given)).tolist())
        return results

    result: list[object] = cluster.agree("ranks.mean()", propose, decide)
    return result
