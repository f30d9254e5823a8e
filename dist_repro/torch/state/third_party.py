"""Objects of Accelerate, DeepSpeed and torchdata in a run's `state`. None of these libraries is imported here."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any, TypedDict

import torch

from dist_repro.checkpoint.blobs import checksum
from dist_repro.errors import ReproError, warn
from dist_repro.frameworks import is_instance
from dist_repro.process.steps import Observer, Step
from dist_repro.state.entries import Entry, check_shapes
from dist_repro.torch.private import need
from dist_repro.torch.state.optimizers import Table, check_numbered, group_options, set_group_options
from dist_repro.torch.state.weights import Sample, Sampler, count_non_finite

#: By the class of DeepSpeed's optimizer, where it keeps this rank's part of the weights in full precision.
_MASTERS = {
    "DeepSpeedZeroOptimizer": "single_partition_of_fp32_groups",
    "DeepSpeedZeroOptimizer_Stage3": "fp32_partitioned_groups_flat",
}
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


def is_stateful_loader(value: object) -> bool:
    return is_instance(value, "torchdata.stateful_dataloader", "StatefulDataLoader")


def is_of_deepspeed(value: object) -> bool:
    """Whether it is DeepSpeed's, or a user's subclass of an engine or of an optimizer that partitions its state."""
    return (
        type(value).__module__.partition(".")[0] == "deepspeed"
        or is_instance(value, "deepspeed", "DeepSpeedEngine")
        or is_instance(value, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")
    )


def is_wrapper(value: object) -> bool:
    """Whether it only stands in front of an optimizer."""
    return any(cls.__name__ in ("AcceleratedOptimizer", "LightningOptimizer") for cls in type(value).__mro__)


def unwrapped(value: Any) -> Any:
    if is_instance(value, "accelerate.scheduler", "AcceleratedScheduler"):
        return value.scheduler
    return value.optimizer if is_wrapper(value) else value


def refuse_inexact_modes(state: Any) -> None:
    """Raise if Accelerate, whose `state` this is, runs in a mode that cannot be resumed exactly."""
    mode = state.distributed_type.name
    if mode in ("DEEPSPEED", "MEGATRON_LM", "XLA") or (mode == "FSDP" and state.fsdp_plugin.fsdp_version != 2):
        raise ReproError(
            f"Accelerate is in {mode} mode, whose state and order of sums dist_repro cannot reach, so a resume would "
            "not be exact. Use DDP, or give a Run the FSDP2 model or the DeepSpeed engine yourself."
        )


class _AcceleratorState(TypedDict):
    step: int
    scaler: dict[str, float] | None


class _Accelerator(Entry):
    """Where it stands in an accumulation, and its gradient scaler."""

    kind = "accelerate.Accelerator"

    def state(self) -> _AcceleratorState:
        target = self.target
        return {"step": target.step, "scaler": target.scaler and target.scaler.state_dict()}

    def load(self, state: _AcceleratorState, notes: None, *, exact: bool) -> None:
        self.target.step = state["step"]
        if self.target.scaler is not None:
            self.target.scaler.load_state_dict(state["scaler"])


class _StatefulLoader(Entry):
    kind = "torchdata.StatefulDataLoader"
    stable = comparable = False

    def load(self, state: object, notes: None, *, exact: bool) -> None:
        self.target.load_state_dict(state)
        self.target.state_dict()  # makes its iterator, which draws, before the global generators are restored


class _EngineState(TypedDict):
    module: dict[str, torch.Tensor]
    masters: list[torch.Tensor]
    moments: list[Table]
    groups: list[Table]
    scaler: dict[str, float]
    counters: dict[str, int]
    scheduler: object


class _Engine(Entry, Observer):
    """A DeepSpeed engine under ZeRO 1, 2 or 3. Its own checkpoints are pickles, so we read and write its tensors."""

    kind = "deepspeed.Engine"
    sharded = True

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        if type(target).__name__ != "DeepSpeedEngine":
            raise ReproError("is a part of DeepSpeed. Pass only the DeepSpeedEngine, which holds all the others.")
        self._zero = target.optimizer
        offloads = target.zero_offload_optimizer() is not None or target.zero_offload_param() is not None
        if type(self._zero).__name__ not in _MASTERS or offloads:
            raise ReproError("is an engine that dist_repro cannot save. Use ZeRO stage 1, 2 or 3, without offloading.")
        self._inner = need(self._zero, "optimizer")
        self._sampler: Sampler | None = None

    def after_step(self, step: Step) -> None:
        """Make a save wait for the engine's update, because it hides gradients that are accumulating."""
        step.may_save &= self.target.micro_steps % self.target.gradient_accumulation_steps() == 0

    def is_model(self) -> bool:
        return True

    def sample(self, *, anew: bool = False) -> Sample:
        if anew or self._sampler is None:
            self._sampler = Sampler(getattr(value, "ds_tensor", value) for value in self.target.module.parameters())
        return self._sampler.take()

    def count_non_finite(self) -> int:
        return count_non_finite(self._masters())

    def covered(self) -> list[object]:
        return [*self.target.modules(), self._zero, self._inner, self.target.lr_scheduler]

    def _masters(self) -> list[torch.Tensor]:
        return list(need(self._zero, _MASTERS[type(self._zero).__name__]))

    def _weights(self) -> dict[str, torch.Tensor]:
        """The module's tensors by name. Under stage 3, each is this rank's part."""
        named = self.target.module.state_dict(keep_vars=True).items()
        return {name: getattr(value, "ds_tensor", value).detach() for name, value in named}

    def state(self) -> _EngineState:
        engine, scaler = self.target, vars(need(self._zero, "loss_scaler"))
        return {
            "module": self._weights(),
            "masters": [master.detach() for master in self._masters()],
            "moments": [dict(self._inner.state.get(master, {})) for master in self._masters()],
            "groups": group_options(self._inner),
            "scaler": {name: value for name, value in scaler.items() if isinstance(value, (int, float))},
            "counters": {name: need(engine, name) for name in _COUNTERS},
            "scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
        }

    def fingerprinted(self) -> list[torch.Tensor]:
        return [master.detach() for master in self._masters()]

    def facts(self) -> dict[str, str]:
        """A digest of the engine's config. Bucket sizes, for one, change the order of its sums."""
        return {"config": checksum(json.dumps(self.target.config, sort_keys=True, default=str).encode())[:12]}

    def check(self, state: _EngineState, *, exact: bool) -> None:
        check_shapes(state["module"], self._weights())
        check_numbered("its partition", state["masters"], self._masters())

    def load(self, state: _EngineState, notes: None, *, exact: bool) -> None:
        """Collective under stage 3, which keeps small parameters whole on every rank."""
        gathers = hasattr(self._zero, "checkpoint_event_prologue")
        if gathers:
            self._zero.checkpoint_event_prologue()
        for name, value in self._weights().items():
            value.copy_(state["module"][name])
        for master, saved, moments in zip(self._masters(), state["masters"], state["moments"]):
            master.detach().copy_(saved)
            self._inner.state[master] = moments
        set_group_options(self._inner, state["groups"])
        vars(self._zero.loss_scaler).update(state["scaler"])
        for name, count in state["counters"].items():
            setattr(self.target, name, count)
        if self.target.lr_scheduler is not None:
            self.target.lr_scheduler.load_state_dict(state["scheduler"])
        if gathers:
            self._zero.checkpoint_event_epilogue()

    def is_saved_by_user(self) -> bool:
        return True

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        return "a part of its state"


def adapt(target: Any) -> Entry | None:
    if is_of_deepspeed(target):
        return _Engine(target)
    if is_instance(target, "accelerate", "Accelerator"):
        return _Accelerator(target)
    if is_stateful_loader(target):
        if target.num_workers:
            warn(
                "A StatefulDataLoader does not save its workers' generators, so a resume is exact only if the dataset "
                "draws no random numbers. dist_repro.torch.DataLoader has no such limit.",
                suspect="worker streams",
            )
        return _StatefulLoader(target)
    if is_instance(target, "accelerate.optimizer", "AcceleratedOptimizer"):
        refuse_inexact_modes(target.accelerator_state)
    return None


def check(entries: Mapping[str, Entry]) -> None:
    """Raise if a prepared optimizer relies on an Accelerator that is not in `state`."""
    prepared = [
        e.given for e in entries.values() if is_instance(e.given, "accelerate.optimizer", "AcceleratedOptimizer")
    ]
    needed = any(value.scaler is not None or value.gradient_state.num_steps > 1 for value in prepared)
    if needed and not any(isinstance(entry, _Accelerator) for entry in entries.values()):
        raise ReproError(
            "The Accelerator counts accumulation steps and holds the gradient scaler, but is not in `state`. "
            "Add it: dict(..., accelerator=accelerator)."
        )
