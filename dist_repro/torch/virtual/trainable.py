"""Which models and optimizers virtual ranks can train with, and which models are already theirs."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from dist_repro.errors import ReproError
from dist_repro.job import current
from dist_repro.torch import private
from dist_repro.torch.reduction import fsdp_hook
from dist_repro.torch.reduction.all_reduce import has_sparse_gradients
from dist_repro.torch.state.tensors import is_sharded

#: For each module of a model that virtual ranks train, how many they are.
counts: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()

SPARSE = "Virtual ranks do not take sparse gradients. Build embeddings with sparse=False."

#: These optimizers' update of an element reads other elements, or rounds it by its place in a shard.
_NOT_ELEMENTWISE = ("Adafactor", "Muon", "LBFGS", "LAMB", "Lamb", "FusedLAMB", "Shampoo")
_ROUNDED_BY_PLACE = ("SGD", "RMSprop")


def check(models: Sequence[torch.nn.Module]) -> None:
    if not models or not all(isinstance(model, torch.nn.Module) for model in models):
        raise ReproError(
            "VirtualRanks needs the count and then each model that is trained, as in VirtualRanks(8, net). "
            "Put loose parameters in an nn.ParameterList."
        )
    if any(isinstance(part, torch.nn.SyncBatchNorm) for model in models for part in model.modules()):
        raise ReproError(
            "SyncBatchNorm needs all ranks to run at once, and virtual ranks take turns. Use BatchNorm or GroupNorm."
        )
    if any(map(has_sparse_gradients, models)):
        raise ReproError(SPARSE)
    tensors = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
    if any(map(torch.nn.parameter.is_lazy, tensors)):
        raise ReproError("A model has lazy parameters with no shape yet. Pass one batch through it first.")
    if any(tensor.is_meta for tensor in tensors):
        raise ReproError("A model is on the meta device. Call dist_repro.torch.materialize(model, device) first.")
    check_not_in_ddp(models)


def check_not_in_ddp(models: Sequence[torch.nn.Module]) -> None:
    """Raise if DDP wraps a model. A module does not know what wraps it, so this asks the garbage collector."""
    ours = {id(parameter) for model in models for parameter in model.parameters()}

    def wrapped() -> bool:
        wrappers = (value for value in gc.get_objects() if issubclass(type(value), DistributedDataParallel))
        return any(id(p) in ours for wrapper in filter(private.is_initialized, wrappers) for p in wrapper.parameters())

    if not wrapped():
        return
    gc.collect()  # the wrapper may have been dropped, and live on only in a cycle
    if wrapped():
        raise ReproError(
            "A model is in both VirtualRanks and DistributedDataParallel, which would each reduce its gradients. "
            "VirtualRanks takes DDP's place: remove the DDP wrapper."
        )


def sharded_parameters(models: Sequence[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """The models' sharded parameters. After a forward pass, `parameters()` would list whole stand-ins for them."""
    units = (unit for model in models for unit in private.fsdp_units(model))
    return [parameter for unit in units for parameter, _ in private.fsdp_parameters(unit)]


def pin_shards(models: Sequence[torch.nn.Module]) -> list[fsdp_hook.Reducer]:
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
    """Raise if its result depends on where the shards are cut."""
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
