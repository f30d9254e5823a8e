"""A DeepSpeed engine under ZeRO 1, 2 or 3. Its own checkpoints are pickles, so we read and write its tensors."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch

from dist_repro.checkpoint.format.blobs import checksum
from dist_repro.errors import ReproError
from dist_repro.process.steps import Observer, Step
from dist_repro.state.entries import Entry, check_shapes
from dist_repro.torch.private import need
from dist_repro.torch.state.weights import Sampler, count_non_finite

#: By the class of the optimizer, where it keeps this rank's part of the weights in full precision.
_MASTERS = {
    "DeepSpeedZeroOptimizer": "single_partition_of_fp32_groups",
    "DeepSpeedZeroOptimizer_Stage3": "fp32_partitioned_groups_flat",
}
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")


class EngineEntry(Entry, Observer):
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

    def sample(self, *, anew: bool = False) -> Any:
        if anew or self._sampler is None:
            self._sampler = Sampler(getattr(value, "ds_tensor", value) for value in self.target.module.parameters())
        return self._sampler.take()

    def count_non_finite(self) -> int:
        return count_non_finite(self._masters())

    def covered(self) -> list[Any]:
        return [*self.target.modules(), self._zero, self._inner, self.target.lr_scheduler]

    def _masters(self) -> list[torch.Tensor]:
        return list(need(self._zero, _MASTERS[type(self._zero).__name__]))

    def _weights(self) -> dict[str, Any]:
        """The module's tensors by name. Under stage 3, each is this rank's part."""
        named = self.target.module.state_dict(keep_vars=True).items()
        return {name: getattr(value, "ds_tensor", value).detach() for name, value in named}

    def state(self) -> Any:
        engine, scaler = self.target, vars(need(self._zero, "loss_scaler"))
        return {
            "module": self._weights(),
            "masters": [master.detach() for master in self._masters()],
            "moments": [dict(self._inner.state.get(master, {})) for master in self._masters()],
            "groups": [{key: v for key, v in group.items() if key != "params"} for group in self._inner.param_groups],
            "scaler": {name: value for name, value in scaler.items() if isinstance(value, (int, float))},
            "counters": {name: need(engine, name) for name in _COUNTERS},
            "scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
        }

    def fingerprinted(self) -> Any:
        return [master.detach() for master in self._masters()]

    def facts(self) -> Mapping[str, Any]:
        """A digest of the engine's config. Bucket sizes, for one, change the order of its sums."""
        return {"config": checksum(json.dumps(self.target.config, sort_keys=True, default=str).encode())[:12]}

    def check(self, state: Any, *, exact: bool) -> None:
        check_shapes(state["module"], self._weights())
        sides = state["masters"], self._masters()
        check_shapes(*({f"its partition #{index}": value for index, value in enumerate(side)} for side in sides))

    def load(self, state: Any, notes: Any, *, exact: bool) -> None:
        """Collective under stage 3, which keeps small parameters whole on every rank."""
        gathers = hasattr(self._zero, "checkpoint_event_prologue")
        if gathers:
            self._zero.checkpoint_event_prologue()
        for name, value in self._weights().items():
            value.copy_(state["module"][name])
        for master, saved, moments in zip(self._masters(), state["masters"], state["moments"]):
            master.detach().copy_(saved)
            self._inner.state[master] = moments
        for group, saved in zip(self._inner.param_groups, state["groups"]):
            group.update(saved)
        vars(self._zero.loss_scaler).update(state["scaler"])
        for name, value in state["counters"].items():
            setattr(self.target, name, value)
        if self.target.lr_scheduler is not None:
            self.target.lr_scheduler.load_state_dict(state["scheduler"])
        if gathers:
            self._zero.checkpoint_event_epilogue()

    def is_saved_by_user(self) -> bool:
        return True

    def held_per_rank(self, differing: Collection[str]) -> str | None:
        return "a part of its state"
