"""Objects of Accelerate, DeepSpeed and torchdata in a run's `state`. None of these libraries is imported here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dist_repro.errors import ReproError, warn
from dist_repro.frameworks import is_instance
from dist_repro.state.entries import Entry
from dist_repro.torch.state.deepspeed import EngineEntry


def is_stateful_loader(value: Any) -> bool:
    return is_instance(value, "torchdata.stateful_dataloader", "StatefulDataLoader")


def is_of_deepspeed(value: Any) -> bool:
    """Whether it is DeepSpeed's, or a user's subclass of an engine or of an optimizer that partitions its state."""
    return (
        type(value).__module__.partition(".")[0] == "deepspeed"
        or is_instance(value, "deepspeed", "DeepSpeedEngine")
        or is_instance(value, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")
    )


def is_wrapper(value: Any) -> bool:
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


class _Accelerator(Entry):
    """Where it stands in an accumulation, and its gradient scaler."""

    kind = "accelerate.Accelerator"

    def state(self) -> Any:
        target = self.target
        return {"step": target.step, "scaler": target.scaler and target.scaler.state_dict()}

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        self.target.step = state["step"]
        if self.target.scaler is not None:
            self.target.scaler.load_state_dict(state["scaler"])


class _StatefulLoader(Entry):
    kind = "torchdata.StatefulDataLoader"
    stable = comparable = False

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        self.target.load_state_dict(state)
        self.target.state_dict()  # makes its iterator, which draws, before the global generators are restored


def adapt(target: Any) -> Entry | None:
    if is_of_deepspeed(target):
        return EngineEntry(target)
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
