"""Chooses the entry for each torch object in a run's `state`, and prepares those objects for exact training."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch

from dist_repro.data.reader import ResumableLoader, reader_of
from dist_repro.errors import ReproError, warn
from dist_repro.frameworks import is_instance
from dist_repro.job import current
from dist_repro.process.steps import Observer
from dist_repro.state.entries import Entry, only_a_snapshot
from dist_repro.torch import private, settings
from dist_repro.torch.reduction import ddp_hook, fsdp_hook
from dist_repro.torch.state import third_party
from dist_repro.torch.state.gradients import Updates
from dist_repro.torch.state.inspector import SCHEDULERS
from dist_repro.torch.state.modules import ModuleEntry, TensorEntry
from dist_repro.torch.state.optimizers import OptimizerEntry, SchedulerEntry, ZeroEntry
from dist_repro.torch.state.tensors import is_sharded, placed_like
from dist_repro.torch.wrappers import plain_name


def adapt(target: object) -> Entry | None:
    if entry := third_party.adapt(target):
        return entry
    target = third_party.unwrapped(target)
    if isinstance(target, torch.nn.Module):
        if any(is_instance(part, "torch.distributed.fsdp", "FullyShardedDataParallel") for part in target.modules()):
            raise ReproError("is sharded by FSDP1, whose flat parameters cannot be saved. Use FSDP2's fully_shard.")
        return ModuleEntry(target)
    if is_instance(target, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return ZeroEntry(target)
    if isinstance(target, torch.optim.Optimizer):
        return OptimizerEntry(target)
    if isinstance(target, SCHEDULERS):
        return SchedulerEntry(target)
    if isinstance(target, torch.Tensor):
        return TensorEntry(target)
    if _is_stock_loader(target) or private.in_fabric_loader(target) is not None:
        raise ReproError(
            "is a stock DataLoader, or a wrapper of one, which has no position to restore. Use "
            "dist_repro.torch.DataLoader.from_loader(loader), here and in the loop."
        )
    if isinstance(target, dict) and (owner := _owner_of(target)):
        raise ReproError(only_a_snapshot(owner))
    return None


def _owner_of(values: dict[object, object]) -> str | None:
    """The sort of object whose `state_dict()` this is, as `torch.save` would take it."""
    if private.is_module_state(values):
        return "model"
    return next((owner for owner, keys in private.STATE_KEYS if values.keys() >= keys), None)


def _is_stock_loader(value: object) -> bool:
    return isinstance(value, torch.utils.data.DataLoader) and not isinstance(value, ResumableLoader)


def check_iterable(iterable: object) -> None:
    if (inner := private.in_fabric_loader(iterable)) is not None:
        if not isinstance(inner, ResumableLoader) or not reader_of(inner).passes.managed:
            warn(
                "run.steps() was given Fabric's copy of a loader, which a resume starts again. Use what "
                "dist_repro.torch.DataLoader.from_loader(loader) makes of it, and put that in `state`."
            )
    elif private.is_stock_iterator(iterable) or (
        _is_stock_loader(iterable) and not third_party.is_stateful_loader(iterable)
    ):
        warn(
            "run.steps() was given a stock DataLoader, which a resume starts again in another order. "
            "Use dist_repro.torch.DataLoader.from_loader(loader), and put it in `state`."
        )


def prepare(entries: Mapping[str, Entry], *, pin: bool) -> Sequence[Observer]:
    modules = [entry for entry in entries.values() if isinstance(entry, ModuleEntry)]
    third_party.check(entries)
    settings.pin_this_thread()
    shard = next((p for entry in modules for p in entry.named().values() if is_sharded(p)), None)
    _pin(modules, pin=pin, sharded=shard is not None)
    if shard is not None:
        from dist_repro.torch.state import dtensor

        dtensor.start_generator(shard.device_mesh)
    optimizers = [entry for entry in entries.values() if isinstance(entry, OptimizerEntry)]
    updates = Updates([entry.target for entry in optimizers if private.takes_hooks(entry.target)])
    holders = {name: entry for name, entry in entries.items() if isinstance(entry, (ModuleEntry, TensorEntry))}
    names = _parameter_names(holders)
    earlier: dict[str, Entry] = {}
    for name, entry in entries.items():
        entry.follow_weights(earlier)
        earlier |= {name: entry} if entry.is_model() else {}
    optimized = {id(parameter) for entry in optimizers for parameter in entry.parameters()}
    for entry in entries.values():
        held = entry.bare.parameters() if isinstance(entry, ModuleEntry) else [entry.target]
        entry.optimized = not optimized.isdisjoint(map(id, held))
        entry.placed_like = placed_like if shard is not None else None
        if isinstance(entry, (ModuleEntry, TensorEntry, OptimizerEntry)):
            entry.updates = updates
        if isinstance(entry, OptimizerEntry):
            entry.names = names
            if shard is None:  # FSDP2 swaps parameters as it works
                entry.still_held = functools.partial(_parameter_names, holders)
    return [updates, *(entry for entry in entries.values() if isinstance(entry, Observer))]


def _parameter_names(entries: Mapping[str, Entry]) -> dict[int, str]:
    names: dict[int, str] = {}
    for name, entry in sorted(entries.items()):
        if isinstance(entry, ModuleEntry):
            for key, parameter in entry.bare.named_parameters():
                names.setdefault(id(parameter), f"{name}.{plain_name(key)}")
        elif isinstance(entry, TensorEntry):
            names.setdefault(id(entry.target), name)
    return names


def _pin(modules: list[ModuleEntry], *, pin: bool, sharded: bool) -> None:
    """Pin the DDP models and FSDP2 over NCCL, and warn of any sum of gradients whose order may still change."""
    wrappers = [wrapper for entry in modules for wrapper in entry.wrappers]
    for wrapper in wrappers:
        if pin and not private.has_comm_hook(wrapper):
            ddp_hook.pin(wrapper)
    obstacles = [fsdp_hook.pin_over_nccl(entry.bare) for entry in modules] if pin else ["pin=False was passed."]
    # Two numbers have one sum, whatever the order.
    if current().world_size < 3 or any(entry.virtual_ranks for entry in modules):
        return
    if any(fsdp_hook.left_to_nccl(entry.bare) for entry in modules):
        warn(
            "NCCL adds this sharded model's gradients in an order that may change when the job moves to other hosts, "
            f"because it is not pinned. {next(filter(None, obstacles))}",
            suspect="NCCL's order",
        )
    if sharded and settings.nccl_came_first() and not all(fsdp_hook.covers_all_shards(one.bare) for one in modules):
        warn(
            "NCCL was started before dist_repro.init(), so it may add the sharded model's gradients in the NVLink "
            "switch, in an order that changes from run to run. Call dist_repro.init() before init_process_group(), or "
            "export NCCL_NVLS_ENABLE=0.",
            suspect="NCCL's order",
        )
    trains = any(
        parameter.requires_grad for entry in modules if not entry.per_rank for parameter in entry.bare.parameters()
    )
    if not all(map(ddp_hook.is_pinned, wrappers)):
        cause = "a DDP model has a communication hook of its own" if pin else "pin=False was passed"
    elif trains and not wrappers and not sharded and torch.distributed.is_initialized():
        cause = "`state` holds no DDP model (if there is one, pass it instead of its .module)"
    else:
        return
    warn(
        f"Gradients have no pinned reduction, because {cause}. On 3 or more ranks the order of their sum "
        "can change at a resume, and the bits with it. See dist_repro.torch.pin_reduction.",
        suspect="reduction order",
    )
