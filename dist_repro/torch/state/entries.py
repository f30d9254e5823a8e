"""torch objects in a run's `state`."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import lr_scheduler

from dist_repro.data.resumable import ResumableLoader
from dist_repro.errors import ReproError, warn
from dist_repro.job import current
from dist_repro.process.steps import Observer, Step
from dist_repro.state.entries import ArrayEntry, Entry, check_shapes, only_a_snapshot
from dist_repro.torch import private
from dist_repro.torch.reduction import ddp_hook
from dist_repro.torch.state import third_party
from dist_repro.torch.state.freezing import Freezing
from dist_repro.torch.state.tensors import is_sharded
from dist_repro.torch.virtual import trainable
from dist_repro.torch.wrappers import bare, buffer_syncs, ddp_in, is_compiled, plain_name, set_buffer_syncs

#: In old releases of torch the second is no subclass of the first.
SCHEDULERS = (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau)


class _Updates(Observer):
    """Which optimizers have stepped since the last step began."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer] = ()) -> None:
        self._stepped = stepped = weakref.WeakSet[torch.optim.Optimizer]()
        for optimizer in optimizers:
            hook = optimizer.register_step_post_hook(lambda optimizer, *_: stepped.add(optimizer))
            weakref.finalize(self, hook.remove)

    def before_step(self, step: Step) -> None:
        self._stepped.clear()

    def parameters(self) -> set[int]:
        return {id(p) for optimizer in self._stepped for group in optimizer.param_groups for p in group["params"]}


class _Module(Entry):
    """Stored under the names of the bare model, so that it loads with or without wrappers."""

    kind = "torch.Module"
    to_device = False
    replicated = True

    def __init__(self, target: torch.nn.Module) -> None:
        super().__init__(target)
        self.wrappers = ddp_in(target)
        self.virtual_ranks = next(filter(None, map(trainable.counts.get, target.modules())), None)
        self.updates = _Updates()
        self.bare = bare(target)
        self.freezing = Freezing(self.bare)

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
        return _by_shard(value for value in self.named().values() if isinstance(value, torch.nn.Parameter))

    def notes(self) -> Any:
        used = self.updates.parameters()
        dense = [(i, p) for i, p in enumerate(self.bare.parameters()) if p.grad is not None and not p.grad.is_sparse]
        return {
            "sync_buffers": buffer_syncs(self.wrappers),
            "frozen": self.freezing.frozen(),
            # A gradient that the last step did not use may be accumulating. A used one comes back as zeros:
            # after zero_grad(set_to_none=False) an optimizer updates an idle parameter only if it has one.
            "gradients": {i: None if id(p) in used or p.grad is None else p.grad.detach() for i, p in dense},
        }

    def facts(self) -> Mapping[str, Any]:
        return {
            "compiled": is_compiled(self.target),
            "pinned": bool(self.virtual_ranks) or any(map(ddp_hook.is_pinned, self.wrappers)),
        }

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
            if then != now:
                raise ReproError(f"{name} was placed as {then} and is {now}. Shard it as the saved run did.")

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        present = self.bare.state_dict()
        renamed: Any = OrderedDict((name, state[plain_name(name)]) for name in present)
        private.copy_metadata(renamed, present)
        self.bare.load_state_dict(renamed)
        set_buffer_syncs(self.wrappers, notes["sync_buffers"])
        self.freezing.expect(notes.get("frozen") if exact else None)
        gradients = notes["gradients"]
        for index, parameter in enumerate(self.bare.parameters()):
            parameter.grad = torch.zeros_like(parameter) if index in gradients else None
            if parameter.grad is not None and gradients[index] is not None:
                parameter.grad.copy_(gradients[index])


def _by_shard(tensors: Iterable[torch.Tensor]) -> dict[str, list[torch.Tensor]]:
    found: dict[str, list[torch.Tensor]] = {}
    for tensor in map(torch.Tensor.detach, tensors):
        shard = ""
        if is_sharded(tensor):
            from dist_repro.torch.state import dtensor

            shard, tensor = dtensor.shard_name(tensor), private.local_tensor(tensor)
        found.setdefault(shard, []).append(tensor)
    return found


class _Optimizer(Entry):
    to_device = False

    def __init__(self, target: torch.optim.Optimizer) -> None:
        super().__init__(target)
        self.kind = f"torch optimizer {type(target).__name__}"

    def check(self, state: Any, *, exact: bool) -> None:
        then, now = (
            [len(group["params"]) for group in side] for side in (state["param_groups"], self.target.param_groups)
        )
        if then != now:
            raise ReproError(f"its groups had {then} parameters and have {now}. Add the same groups before resuming.")

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        self.target.load_state_dict(state)
        # torch has cast each floating tensor to its parameter's dtype, which rounds float32 moments.
        for saved_group, group in zip(state["param_groups"], self.target.param_groups):
            for index, parameter in zip(saved_group["params"], group["params"]):
                for name, saved in state["state"].get(index, {}).items():
                    loaded = self.target.state[parameter].get(name)
                    if torch.is_tensor(saved) and torch.is_tensor(loaded) and saved.dtype != loaded.dtype:
                        self.target.state[parameter][name] = saved.to(loaded.device)
                    elif isinstance(saved, str):
                        self.target.state[parameter][name] = saved


def _without_code(state: Any) -> Any:
    if type(state) is dict:
        return {name: _without_code(value) for name, value in state.items() if not callable(value)}
    return [_without_code(item) for item in state] if type(state) is list else state


class _Scheduler(Entry):
    """Some stock schedulers put functions in their state. Those are code, and a new instance has them too."""

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.kind = f"torch scheduler {type(target).__name__}"

    def state(self) -> Any:
        return _without_code(self.target.state_dict())


class _Tensor(ArrayEntry):
    def __init__(self, target: torch.Tensor) -> None:
        super().__init__(target)
        self.replicated = target.requires_grad

    def state(self) -> Any:
        return self.target.detach()  # anew each time, because `parameter.data = ...` gives it other memory

    def weights(self) -> Mapping[str, Any]:
        return _by_shard([self.target])


def adapt(target: Any) -> Entry | None:
    if entry := third_party.adapt(target):
        return entry
    target = third_party.unwrapped(target)
    if isinstance(target, torch.nn.Module):
        return _Module(target)
    if isinstance(target, torch.optim.Optimizer):
        return _Optimizer(target)
    if isinstance(target, SCHEDULERS):
        return _Scheduler(target)
    if isinstance(target, torch.Tensor):
        return _Tensor(target)
    if _is_stock_loader(target):
        raise ReproError(
            "is a stock DataLoader, which has no position to restore. Use dist_repro.torch.DataLoader: "
            "it takes the same arguments."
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
    if _is_stock_loader(iterable) and not third_party.is_stateful_loader(iterable):
        warn(
            "run.steps() was given a stock DataLoader, which a resume starts again in another order. "
            "Use dist_repro.torch.DataLoader, and put it in `state`."
        )


def prepare(entries: Mapping[str, Entry], *, pin: bool) -> Sequence[Observer]:
    modules = [entry for entry in entries.values() if isinstance(entry, _Module)]
    third_party.check(entries)
    shard = next((p for entry in modules for p in entry.named().values() if is_sharded(p)), None)
    _pin(modules, pin=pin, sharded=shard is not None)
    if shard is not None:
        from dist_repro.torch.state import dtensor

        dtensor.start_generator(shard)
    optimizers = [entry.target for entry in entries.values() if isinstance(entry, _Optimizer)]
    updates = _Updates([optimizer for optimizer in optimizers if private.takes_hooks(optimizer)])
    for entry in modules:
        entry.updates = updates
    return [updates, *(entry.freezing for entry in modules)]


def _pin(modules: list[_Module], *, pin: bool, sharded: bool) -> None:
    wrappers = [wrapper for entry in modules for wrapper in entry.wrappers]
    for wrapper in wrappers:
        if pin and not private.has_comm_hook(wrapper):
            ddp_hook.pin_reduction(wrapper)
    # Two numbers have one sum, whatever the order.
    if current().world_size < 3 or any(entry.virtual_ranks for entry in modules):
        return
    trains = any(parameter.requires_grad for entry in modules for parameter in entry.bare.parameters())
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
