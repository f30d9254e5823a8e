"""torch objects in a run's `state`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from dist_repro.checkpoint.format.encoding import Encoder
from dist_repro.data.resumable import ResumableLoader, reader_of
from dist_repro.errors import ReproError, warn
from dist_repro.frameworks import is_instance
from dist_repro.job import current
from dist_repro.process.steps import Observer, Step
from dist_repro.rng import keras_seeds
from dist_repro.state.attributes import Changes
from dist_repro.state.entries import ArrayEntry, Entry, check_shapes, only_a_snapshot
from dist_repro.torch import private, settings
from dist_repro.torch.reduction import ddp_hook, fsdp_hook
from dist_repro.torch.state import third_party
from dist_repro.torch.state.gradients import Updates
from dist_repro.torch.state.inspector import SCHEDULERS
from dist_repro.torch.state.optimizers import OptimizerEntry, SchedulerEntry, ZeroEntry
from dist_repro.torch.state.tensors import is_sharded, placed_like
from dist_repro.torch.virtual import trainable
from dist_repro.torch.wrappers import bare, buffer_syncs, ddp_in, is_compiled, plain_name, set_buffer_syncs


class _Module(Entry, Observer):
    """Stored under the names of the bare model, so that it loads with or without wrappers."""

    kind = "torch.Module"
    to_device = False
    replicated = True

    def __init__(self, target: torch.nn.Module) -> None:
        super().__init__(target)
        self.wrappers = ddp_in(target)
        self.virtual_ranks = next(filter(None, map(trainable.counts.get, target.modules())), None)
        self.updates = Updates()
        self.bare = bare(target)
        self._training_in_steps = self.bare.training

    def before_step(self, step: Step) -> None:
        for wrapper in self.wrappers:
            ddp_hook.warm_up(wrapper)

    def after_step(self, step: Step) -> None:
        self._training_in_steps = self.bare.training

    def roots(self) -> dict[str, Any]:
        return {"": self.bare}

    def is_meter(self) -> bool:
        return next(self.bare.parameters(), None) is None

    def covered(self) -> list[Any]:
        return list(self.bare.modules())

    def changed_attributes(self, hashed: Encoder | None, *, by_hand: bool) -> Changes:
        """Scripts often save between `eval()` and `train()`, and the second would not run after a resume."""
        changes = super().changed_attributes(hashed, by_hand=by_hand)
        if by_hand and self._training_in_steps and not self.bare.training:
            return changes._replace(values={k: v for k, v in changes.values.items() if not k.endswith(".training")})
        return changes

    def fingerprinted(self) -> Any:
        return list(self.named().values())

    def named(self) -> dict[str, Any]:
        return {plain_name(name): value for name, value in self.bare.state_dict(keep_vars=True).items()}

    def state(self) -> dict[str, Any]:
        if any(map(torch.nn.parameter.is_lazy, self.named().values())):
            raise ReproError(
                f"{type(self.bare).__name__} has lazy parameters with no shape yet. Pass one batch through it, "
                "inside dist_repro.shared('setup'), before making the Run."
            )
        return {plain_name(name): value for name, value in self.bare.state_dict().items()}

    def weights(self) -> Mapping[str, Any]:
        seeds = keras_seeds.keyed_states()
        return _by_shard(v for v in self.named().values() if isinstance(v, torch.nn.Parameter) and id(v) not in seeds)

    def notes(self) -> Any:
        return {"sync_buffers": buffer_syncs(self.wrappers), "gradients": self.updates.capture(self.bare.parameters())}

    def facts(self) -> Mapping[str, Any]:
        return {
            "compiled": is_compiled(self.target),
            "pinned": self.is_pinned(),
        }

    def is_pinned(self) -> bool:
        return bool(self.virtual_ranks) or any(map(ddp_hook.is_pinned, self.wrappers)) or fsdp_hook.is_pinned(self.bare)

    def check(self, state: Any, *, exact: bool) -> None:
        # A module that loads for itself may resize its buffers, as quantization observers do.
        resizing = {
            id(buffer)
            for module in self.bare.modules()
            if private.loads_for_itself(module)
            for buffer in module.buffers(recurse=False)
        }
        present = self.named()
        check_shapes(state, {name: ... if id(v) in resizing else v for name, v in present.items()})
        for name, value in present.items():
            then, now = (side.placements if is_sharded(side) else "whole" for side in (state[name], value))
            if then != now and not (then == "whole" and self.virtual_ranks):
                raise ReproError(f"{name} was placed as {then} and is {now}. Shard it as the saved run did.")

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        present = self.bare.state_dict()
        renamed: Any = OrderedDict((name, placed_like(state[plain_name(name)], now)) for name, now in present.items())
        private.copy_metadata(renamed, present)
        self.bare.load_state_dict(renamed)
        set_buffer_syncs(self.wrappers, notes["sync_buffers"])
        if exact and "frozen" in notes:  # as the first release recorded `requires_grad`
            frozen = set(notes["frozen"])
            for index, parameter in enumerate(self.bare.parameters()):
                parameter.requires_grad_(index not in frozen)
        self.updates.restore(self.bare.parameters(), notes["gradients"])

    def buffers(self) -> Mapping[str, Any]:
        known = {id(buffer) for buffer in self.bare.buffers()}
        return {name: value for name, value in self.named().items() if id(value) in known}

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        if self.virtual_ranks:
            return None
        reduced = bool(self.wrappers) and all(buffer_syncs(self.wrappers))
        if not reduced and self.updates.accumulating(self.bare.parameters()):
            return "gradients that are accumulating"
        if self.wrappers and all(wrapper.will_sync_module_buffers() for wrapper in self.wrappers):
            return None
        # Training does not read a norm layer's running statistics.
        own = [name for name in differing if name.rpartition(".")[2] not in ("running_mean", "running_var")]
        return f"a buffer {own[0]} of its own" if own else None

    def load_remainder(self, buffers: Mapping[str, Any], notes: Any) -> None:
        present = self.buffers()
        for name, saved in buffers.items():
            present[name].detach().copy_(saved)
        set_buffer_syncs(self.wrappers, notes["sync_buffers"])
        self.updates.restore(self.bare.parameters(), notes["gradients"])


def _by_shard(tensors: Iterable[torch.Tensor]) -> dict[str, list[torch.Tensor]]:
    found: dict[str, list[torch.Tensor]] = {}
    for tensor in map(torch.Tensor.detach, tensors):
        shard = ""
        if is_sharded(tensor):
            from dist_repro.torch.state import dtensor

            shard, tensor = dtensor.shard_name(tensor), private.local_tensor(tensor)
        found.setdefault(shard, []).append(tensor)
    return found


class _Tensor(ArrayEntry):
    def __init__(self, target: torch.Tensor) -> None:
        super().__init__(target)
        self.replicated = target.requires_grad
        self.updates = Updates()

    def notes(self) -> Any:
        return {"gradients": self.updates.capture([self.target])} if self._has_gradient() else None

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        super().load(state, notes, exact=exact)
        if notes is not None or self._has_gradient():
            self.updates.restore([self.target], notes["gradients"] if notes else {})

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        accumulating = self._has_gradient() and self.updates.accumulating([self.target])
        return "gradients that are accumulating" if accumulating else None

    def _has_gradient(self) -> bool:
        return bool(self.target.is_leaf and self.target.grad is not None)

    def state(self) -> Any:
        return self.target.detach()  # anew each time, because `parameter.data = ...` gives it other memory

    def weights(self) -> Mapping[str, Any]:
        return _by_shard([self.target])


def adapt(target: Any) -> Entry | None:
    if entry := third_party.adapt(target):
        return entry
    target = third_party.unwrapped(target)
    if isinstance(target, torch.nn.Module):
        if any(is_instance(part, "torch.distributed.fsdp", "FullyShardedDataParallel") for part in target.modules()):
            raise ReproError("is sharded by FSDP1, whose flat parameters we cannot save. Use FSDP2's fully_shard.")
        return _Module(target)
    if is_instance(target, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return ZeroEntry(target)
    if isinstance(target, torch.optim.Optimizer):
        return OptimizerEntry(target)
    if isinstance(target, SCHEDULERS):
        return SchedulerEntry(target)
    if isinstance(target, torch.Tensor):
        return _Tensor(target)
    if _is_stock_loader(target) or private.in_fabric_loader(target) is not None:
        raise ReproError(
            "is a stock DataLoader, or a wrapper of one, which has no position to restore. Use "
            "dist_repro.torch.DataLoader.from_loader(loader), here and in the loop."
        )
    if isinstance(target, dict) and (owner := _owner_of(target)):
        raise ReproError(only_a_snapshot(owner))
    return None


def _owner_of(values: dict[Any, Any]) -> str | None:
    """The sort of object whose `state_dict()` this is, as `torch.save` would take it."""
    if private.is_module_state(values):
        return "model"
    return next((owner for owner, keys in private.STATE_KEYS if values.keys() >= keys), None)


def _is_stock_loader(value: Any) -> bool:
    return isinstance(value, torch.utils.data.DataLoader) and not isinstance(value, ResumableLoader)


def check_iterable(iterable: Any) -> None:
    if (inner := private.in_fabric_loader(iterable)) is not None:
        if not isinstance(inner, ResumableLoader) or not reader_of(inner).position.managed:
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
    modules = [entry for entry in entries.values() if isinstance(entry, _Module)]
    third_party.check(entries)
    settings.pin_this_thread()
    shard = next((p for entry in modules for p in entry.named().values() if is_sharded(p)), None)
    _pin(modules, pin=pin, sharded=shard is not None)
    if shard is not None:
        from dist_repro.torch.state import dtensor

        dtensor.start_generator(shard)
    optimizers = [entry for entry in entries.values() if isinstance(entry, OptimizerEntry)]
    updates = Updates([entry.target for entry in optimizers if private.takes_hooks(entry.target)])
    names = _parameter_names(entries)
    for entry in entries.values():
        entry.placed_like = placed_like if shard is not None else None
        if isinstance(entry, (_Module, _Tensor, OptimizerEntry)):
            entry.updates = updates
        if isinstance(entry, OptimizerEntry):
            entry.names = names
    return [updates, _CompileBudget(), *(entry for entry in entries.values() if isinstance(entry, Observer))]


def _parameter_names(entries: Mapping[str, Entry]) -> dict[int, str]:
    names: dict[int, str] = {}
    for name, entry in sorted(entries.items()):
        if isinstance(entry, _Module):
            for key, parameter in entry.bare.named_parameters():
                names.setdefault(id(parameter), f"{name}.{plain_name(key)}")
        elif isinstance(entry, _Tensor):
            names.setdefault(id(entry.target), name)
    return names


class _CompileBudget(Observer):
    def __init__(self) -> None:
        self._steps = 0

    def after_step(self, step: Step) -> None:
        self._steps += 1
        if self._steps == 1 and private.activation_memory_budget() < 1:
            warn(
                "torch.compile's activation_memory_budget is below 1, so the backward pass may draw other dropout "
                "masks than the forward pass did. The gradients then repeat exactly, but are wrong. Leave the budget "
                "at 1 for a model that draws random numbers, and save memory with torch.utils.checkpoint."
            )


def _pin(modules: list[_Module], *, pin: bool, sharded: bool) -> None:
    wrappers = [wrapper for entry in modules for wrapper in entry.wrappers]
    for wrapper in wrappers:
        if pin and not private.has_comm_hook(wrapper):
            ddp_hook.pin(wrapper)
    # Two numbers have one sum, whatever the order.
    if current().world_size < 3 or any(entry.virtual_ranks for entry in modules):
        return
    if settings.uses_nccl() and any(private.fsdp_units(entry.bare) and not entry.is_pinned() for entry in modules):
        warn(
            "NCCL adds this sharded model's gradients in an order that may change when the job moves to other hosts. "
            "Call dist_repro.torch.pin_reduction(model) after fully_shard, in a new run: it changes the bits.",
            suspect="NCCL's order",
        )
    if sharded and settings.nccl_came_first():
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
