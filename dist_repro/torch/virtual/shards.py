"""Virtual ranks on FSDP2: what `Gradients` is for a whole model, and what such a model must be like."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.torch import private
from dist_repro.torch.reduction import fsdp_hook
from dist_repro.torch.reduction.overlap import Pipeline
from dist_repro.torch.state.tensors import is_sharded
from dist_repro.torch.virtual.gradients import Forecast

#: Their update of an element reads other elements, or rounds it by its place in a shard.
_NOT_ELEMENTWISE = ("Adafactor", "Muon", "LBFGS", "LAMB", "Lamb", "FusedLAMB", "Shampoo")
_ROUNDED_BY_PLACE = ("SGD", "RMSprop")


def parameters_of(models: Sequence[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """The models' sharded parameters. After a forward pass, `parameters()` would list whole stand-ins for them."""
    units = (unit for model in models for unit in private.fsdp_units(model))
    return [parameter for unit in units for parameter, _ in private.fsdp_parameters(unit)]


def take_over(models: Sequence[torch.nn.Module]) -> list[fsdp_hook.Reducer]:
    """Pin the sharded models for virtual ranks, and return their reducers. Plain models have none."""
    units, job = [unit for model in models for unit in private.fsdp_units(model)], current()
    managed = {id(parameter) for unit in units for pair in private.fsdp_parameters(unit) for parameter in pair}
    for name, parameter in (pair for model in models for pair in model.named_parameters()):
        if id(parameter) not in managed and (is_sharded(parameter) or (units and parameter.requires_grad)):
            raise ReproError(
                f"The parameter {name} is not managed by fully_shard. Virtual ranks take models that are all plain, or "
                "all sharded by FSDP2 alone."
            )
    if units and not hasattr(units[0], "set_reduce_scatter_unused_params"):
        raise ReproError(f"Virtual ranks on a sharded model need torch 2.13 or later, and this is {torch.__version__}.")
    reducers = [reducer for model in models for reducer in fsdp_hook.pin(model)]
    if any((reducer.process, reducer.processes) != (job.rank, job.world_size) for reducer in reducers):
        raise ReproError(
            "Virtual ranks need a model that is sharded over all processes, in their order. Leave tensor parallelism "
            "and pipeline stages out, and make the mesh with init_device_mesh."
        )
    for unit, reducer in zip(units, reducers):
        unit.set_reduce_scatter_unused_params(True, recurse=False)  # or each turn's buffer could have its own layout
        reducer.takes_turns = True
    return reducers


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    names = {cls.__name__ for cls in type(optimizer).__mro__}
    for group in optimizer.param_groups:
        shards = [private.local_tensor(parameter) for parameter in group["params"] if is_sharded(parameter)]
        fused = group.get("fused") and any(shard.is_cpu for shard in shards)
        if fused or (shards and not names.isdisjoint(_NOT_ELEMENTWISE)):
            raise ReproError(
                f"The result of {'a fused' if fused else 'the'} {type(optimizer).__name__} depends on where the shards "
                "are cut, so it would differ on another number of processes. Use an elementwise optimizer such as "
                "AdamW, and on a CPU leave fused=True out."
            )
        if not names.isdisjoint(_ROUNDED_BY_PLACE) and any(one.is_cpu and one.element_size() < 4 for one in shards):
            raise ReproError(
                f"On a CPU, {type(optimizer).__name__} rounds 16-bit weights by their place in a shard, so the bits "
                "would differ on another number of processes. Keep float32 weights, with a MixedPrecisionPolicy."
            )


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
        for reducer in self._reducers:
            reducer.begin(fsdp_hook.Round(self._round, self._count, idle=rank >= self._count))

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

    def finish(self, used: Sequence[bool], stale: Sequence[bool]) -> Forecast:
        self.discard()
        return Forecast()
