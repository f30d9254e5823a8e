"""`VirtualRanks`: data parallelism whose ranks take turns on however many processes there are."""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from dist_repro.checkpoint import tree_diff
from dist_repro.cluster import reduction_tree
from dist_repro.data import sharding
from dist_repro.errors import ReproError
from dist_repro.process import steps
from dist_repro.process.callbacks import weakly
from dist_repro.rng import portable
from dist_repro.startup.initialization import cluster
from dist_repro.state import agreement
from dist_repro.torch import hooks
from dist_repro.torch.reduction import p2p
from dist_repro.torch.reduction.all_reduce import Exchange
from dist_repro.torch.state.tensors import is_sharded
from dist_repro.torch.virtual import buffers, loop, trainable
from dist_repro.torch.virtual.gradients import Forecast, Gradients, ShardedGradients, make_buckets
from dist_repro.torch.virtual.loop import Loop, VirtualBatch


class VirtualRanks:
    """Collective: train models on `count` virtual ranks, in place of DDP.

    Any number of processes from 1 to `count` gives the bits of pinned DDP on `count` ranks. As with DDP, all
    processes start from the first one's weights and buffers. A model that FSDP2 has sharded keeps its shards.
    """

    def __init__(self, count: int, *models: torch.nn.Module) -> None:
        self._cluster = group = cluster()
        self._models = models

        def set_up() -> list[agreement.Claim]:
            reduction_tree.share(count, group.rank, group.world_size)  # refuses a bad count
            trainable.check(models)
            self._reducers = trainable.pin_shards(models)
            self._channel = p2p.host_channel(group)
            shapes = [[str(t.dtype), list(t.shape), t.requires_grad] for t in self._tensors()]
            return [
                agreement.Claim("the number of virtual ranks", int(count), "Pass the same on every process."),
                agreement.Claim(
                    "the models' shapes", tree_diff.digest(shapes), "Build the same models on every process."
                ),
            ]

        agreement.require(group, "VirtualRanks()", set_up)
        self._count = int(count)
        self._sharded = trainable.sharded_parameters(models)
        sharding.deal(round_robin=bool(self._reducers))
        self._local = sharding.choose(virtual_ranks=count).ranks
        # FSDP's collectives need every process in each round.
        self._turns = -(-self._count // group.world_size) if self._reducers else len(self._local)
        #: By the number of batches, the last parts that a turn got, which a stand-in's turn gets again.
        self._spare: dict[int, tuple[object, ...]] = {}
        self._known_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._copy_first_process()
        self._reports = Exchange(self._channel, group.world_size)
        self._parameters: list[torch.Tensor] = []
        self._layout: list[tuple[int, torch.dtype, torch.device]] | None = None
        self._hooks: list[RemovableHandle] = []
        self._loop: Loop | None = None
        self._checked = False
        self._failure = steps.DeferredError()
        weakref.finalize(
            self, hooks.remove, [register_optimizer_step_pre_hook(weakly(self._before_update))], self._hooks
        )
        for module in self._modules():
            trainable.counts[module] = self._count
        self._follow_parameters()

    @property
    def count(self) -> int:
        return self._count

    @property
    def rank(self) -> int:
        """Inside `each`, the virtual rank whose turn it is."""
        if self._loop is None:
            raise ReproError("There is a virtual rank only inside a ranks.each() loop. Read ranks.rank there.")
        return self._loop.rank if self._loop.rank < self._count else self._local[0]

    def each(self, *batches: Any) -> Generator[Any, None, None]:
        """Collective: give each of this process's virtual ranks a turn, on its own stream.

        It yields that rank's part of a loader's batch, a tuple of parts for several, or its number for none.
        When the loop ends, gradients are the mean over all virtual ranks, and buffers are rank 0's.
        """
        self._refuse_unfinished(loop.NESTED)
        current = self._loop = self._open()
        if not all(map(self._is_ours, batches)):
            current.problem = loop.NOT_VIRTUAL
        try:
            for turn in range(self._turns):
                if current.problem:
                    break
                rank, parts = self._turn(turn, batches)
                current.begin_turn(rank, takes_part=bool(parts))
                if parts:
                    yield parts[0] if len(parts) == 1 else parts
                if self._loop is not current:  # its error was raised inside the body, and caught
                    raise ReproError(current.problem)
                current.end_turn()
        except GeneratorExit:
            # Nothing can be raised from here. The others are told now, and this process at its next move.
            if self._loop is current:
                try:
                    self._close(loop.LEFT_EARLY)
                except ReproError as error:
                    self._failure.error = error
                    if step := steps.current():
                        step.failure = self._failure
            raise
        self._close(current.problem)

    def _is_ours(self, batch: object) -> bool:
        if not isinstance(batch, VirtualBatch) or batch.count != self._count:
            return False
        return all(rank in self._local for rank in batch.by_rank)

    def _turn(self, turn: int, batches: tuple[VirtualBatch, ...]) -> tuple[int, tuple[object, ...]]:
        """A turn's virtual rank, and the parts of the batches that it is given.

        A rank with no batch gets no parts, and is skipped. On a sharded model a stand-in takes its turn, with gradients
        that do not count.
        """
        rank = self._local[turn] if turn < len(self._local) else self._count
        if rank < self._count and all(rank in batch.by_rank for batch in batches):
            parts = tuple(batch.by_rank[rank] for batch in batches) or (rank,)
            if self._reducers:
                self._spare[len(batches)] = parts
            return rank, parts
        if not self._reducers:
            return rank, ()
        if len(batches) not in self._spare:
            raise ReproError(
                "This process has no batch, but a sharded model needs every process in each turn. Pass pad=True to "
                "the loader."
            )
        return self._count + turn, self._spare[len(batches)]

    def mean(self, value: Any) -> torch.Tensor:
        """Collective: the mean of a number or tensor over all virtual ranks, added in the gradients' order.

        Inside `each`, pass this rank's value. The result is NaN until the loop has finished.
        After it, pass a list with the value of each turn.
        """
        if self._loop is not None:
            return self._loop.record(loop.as_metric(value))
        self._refuse_unfinished(loop.NESTED)
        given: list[torch.Tensor] = []

        def by_rank() -> dict[int, list[torch.Tensor]]:
            if not isinstance(value, (list, tuple)) or len(value) != self._turns:
                raise ReproError(
                    "Outside ranks.each(), ranks.mean() needs a list with one value from each turn of the loop. "
                    "Collect such a list, or call ranks.mean(value) inside the loop."
                )
            given.extend(map(loop.as_metric, value))
            return {rank: [metric] for rank, metric in zip(self._local, given)}

        (mean,) = loop.means(self._cluster, self._count, by_rank)
        return given[0].new_tensor(mean)

    def _modules(self) -> list[torch.nn.Module]:
        return list(dict.fromkeys(module for model in self._models for module in model.modules()))

    def _tensors(self) -> list[torch.Tensor]:
        found = (tensor for model in self._models for tensor in (*model.parameters(), *model.buffers()))
        return list(dict.fromkeys(tensor for tensor in found if not is_sharded(tensor)))

    def _copy_first_process(self) -> None:
        """Give all processes the first one's weights and generators, so that code outside `each` draws alike on all."""
        if self._cluster.world_size > 1:
            first, broadcast = self._cluster.rank == 0, self._cluster.transport.broadcast
            weights = broadcast(buffers.pack(self._tensors()).numpy().data if first else b"", 0)
            generators = broadcast(json.dumps(portable.get_rng_state()).encode() if first else b"", 0)
            if not first:
                buffers.unpack(torch.from_numpy(np.frombuffer(weights, np.uint8)), self._tensors())
                portable.set_rng_state(json.loads(bytes(generators)))

    def _follow_parameters(self) -> None:
        """Set up hooks and buckets for the trained parameters, again if some have been frozen, thawed or moved."""
        every = self._sharded or (p for model in self._models for p in model.parameters())
        trained = list(dict.fromkeys(parameter for parameter in every if parameter.requires_grad))
        layout = [(id(parameter), parameter.dtype, parameter.device) for parameter in trained]
        if layout == self._layout:
            return
        self._layout, self._parameters = layout, list(trained)
        #: What followed each set of used buckets last time. That tells a GAN's two loops apart.
        self._forecasts: dict[tuple[int, ...], Forecast] = {}
        self._last: tuple[int, ...] = ()
        hooks.remove(self._hooks)
        # Hooks live as long as the models, and must not keep a discarded `VirtualRanks` in force.
        on_backward = weakly(self._on_backward)
        for index, parameter in enumerate(trained):
            self._hooks.append(parameter.register_post_accumulate_grad_hook(functools.partial(on_backward, index)))
        if self._reducers:
            return
        self._buckets = make_buckets(trained)
        devices = {parameter.device for parameter in trained}
        direct = p2p.device_channel(self._cluster, *devices) if len(devices) == 1 else None
        self._exchange = Exchange(direct or self._channel, self._count) if self._cluster.world_size > 1 else None
        if direct and self._exchange:
            self._exchange.warm_up(*devices)

    def _open(self) -> Loop:
        if not self._checked:  # DDP may have been added since
            self._cluster.together("ranks.each()", lambda: trainable.check_not_in_ddp(self._models))
            self._checked = True
        self._follow_parameters()
        forecast = self._forecasts.get(self._last, Forecast())
        gradients = (
            ShardedGradients(self._reducers, self._parameters, self._count, self._turns)
            if self._reducers
            else Gradients(self._parameters, self._buckets, self._local, self._count, self._exchange, forecast)
        )
        return Loop(self._cluster, self._count, self._turns, gradients, self._modules(), self._reports)

    def _close(self, problem: str | None) -> None:
        assert self._loop is not None
        current, self._loop = self._loop, None
        current.problem = problem
        self._forecasts[self._last] = forecast = current.finish()
        self._last = forecast.buckets

    def _refuse_unfinished(self, problem: str) -> None:
        if self._loop is not None:
            self._close(problem)
        self._failure.raise_now()

    def _on_backward(self, index: int, parameter: torch.Tensor) -> None:
        if self._loop is None:
            parameter.grad = None
            raise ReproError(
                "backward() reached a model of VirtualRanks outside its ranks.each() loop, so that gradient would "
                "stay on one process. Move it into the loop. To look at gradients only, use torch.autograd.grad."
            )
        self._loop.gradients.on_backward(index)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._reducers and optimizer not in self._known_optimizers:
            trainable.check_optimizer(optimizer)
            self._known_optimizers.add(optimizer)
        if self._loop is not None or self._failure.error is not None:
            ours = set(map(id, self._parameters))
            if any(id(parameter) in ours for group in optimizer.param_groups for parameter in group["params"]):
                self._refuse_unfinished(loop.UPDATE_INSIDE)


class TrainerRanks(VirtualRanks):
    """What a trainer needs besides, since it runs a step that was written for real ranks."""

    @property
    def is_sharded(self) -> bool:
        return bool(self._reducers)

    @property
    def turns(self) -> list[int]:
        """This process's virtual ranks, in order. A stand-in has a number beyond the count."""
        return [*self._local, *range(self._count + len(self._local), self._count + self._turns)]

    def rehearse(self, rank: int) -> None:
        assert self._loop is not None
        self._loop.rehearse(rank)

    def retake(self) -> None:
        assert self._loop is not None
        self._loop.retake()

    def release(self) -> None:
        """Leave the models as they were, so that they can be trained in another way."""
        hooks.remove(self._hooks)
        for module in self._modules():
            trainable.counts.pop(module, None)
