"""`VirtualRanksStrategy`: Lightning's DDP strategy, with virtual ranks in the place of DDP."""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from dist_repro.errors import ReproError, check_integer
from dist_repro.frameworks import is_instance
from dist_repro.integrations import listeners
from dist_repro.integrations.lightning import packages, private
from dist_repro.integrations.lightning.steps import VirtualSteps
from dist_repro.integrations.shadows import wrapped
from dist_repro.integrations.virtual import collectives, evaluation, shards
from dist_repro.integrations.virtual.exchange import Exchange
from dist_repro.integrations.virtual.turns import Turns
from dist_repro.torch.clipping import clip_grad_norm_
from dist_repro.torch.state import third_party

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_OF_DDP = ("ddp_comm_hook", "ddp_comm_state", "ddp_comm_wrapper", "model_averaging_period")


class VirtualRanksStrategy:
    """Trains as DDP would on `count` ranks, with any number of processes up to that. It needs a `ReproCallback`.

    `options` are those of `DDPStrategy`. A loader's batch size is that of one virtual rank.
    """

    def __new__(cls, *_: object, **__: object) -> VirtualRanksStrategy:
        caller = sys._getframe(1)
        return _blank(cls, packages.used_by({**caller.f_globals, **caller.f_locals}))

    def __init__(self, count: int, **options: Any) -> None:
        self.count = check_integer("count", count, 1)
        for name in options.keys() & _OF_DDP:
            raise ReproError(f"VirtualRanksStrategy adds the gradients itself, so it cannot take {name}. Leave it out.")
        super().__init__(**options)


def _blank(cls: type, package: str) -> VirtualRanksStrategy:
    made: VirtualRanksStrategy = object.__new__(_for_package(cls, package))
    return made


@functools.cache
def _for_package(cls: type, package: str) -> type:
    bases = cls, _Virtual, sys.modules[package].strategies.DDPStrategy
    return type(cls.__name__, bases, {"__reduce__": lambda self: (_blank, (cls, package), vars(self))})


def count_of(trainer: Trainer) -> int | None:
    return trainer.strategy.count if isinstance(trainer.strategy, VirtualRanksStrategy) else None


def turns_of(trainer: Trainer) -> Turns | None:
    return trainer.strategy.steps.turns if count_of(trainer) else None


class _Virtual(_Base):  # type: ignore[misc]
    """Inside a turn, the ranks are the virtual ones. Outside, every process holds the same values already."""

    count: int
    steps: VirtualSteps
    _stack: ExitStack | None = None

    @property
    def world_size(self) -> int:
        return collectives.current.count if collectives.current else self.count

    @property
    def global_rank(self) -> int:
        return collectives.current.rank if collectives.current else int(super().global_rank)

    @property
    def _is_sharded(self) -> bool:
        return evaluation.is_sharded(self.lightning_module)

    def setup_environment(self) -> None:
        module = self.lightning_module
        if not any(is_instance(one, f"{__package__}.callback", "ReproCallback") for one in module.trainer.callbacks):
            raise ReproError("VirtualRanksStrategy needs the callback too. Pass Trainer(callbacks=[ReproCallback()]).")
        if not module.automatic_optimization:
            raise ReproError(
                "VirtualRanksStrategy cannot work with manual optimization, which updates the weights inside a turn. "
                "Use automatic optimization, or a Run with VirtualRanks."
            )
        super().setup_environment()
        if listeners.overrides(module, "configure_model"):
            from torch.distributed.device_mesh import init_device_mesh

            shape, names = (dist.get_world_size(), 1), ("data_parallel", "tensor_parallel")
            private.set_device_mesh(module, init_device_mesh(self.root_device.type, shape, mesh_dim_names=names))

    def setup(self, trainer: Trainer) -> None:
        self.steps = VirtualSteps(trainer, self.count, super().batch_to_device)
        with (
            private.not_copying_weights(packages.package_of(trainer).strategies.DDPStrategy)
            if self._is_sharded
            else nullcontext()
        ):
            super().setup(trainer)
        self._stack = self.steps.attached()
        if self._is_sharded:
            self._stack.enter_context(wrapped(self.precision_plugin, clip_grad_by_norm=_clip))

    def configure_ddp(self) -> None:
        self.steps.begin_training()

    def teardown(self) -> None:
        if self._stack is not None:
            self._stack.close()
        if self._is_sharded:  # the stock strategy would move the shards to the host
            self.cluster_environment.teardown()
        else:
            super().teardown()

    # Steps

    def process_dataloader(self, dataloader: object) -> object:
        return self.steps.shared_out(dataloader)

    def batch_to_device(self, batch: object, *arguments: object, **options: object) -> object:
        return self.steps.to_device(batch, *arguments, **options)

    def validation_step(self, *arguments: object) -> object:
        return self.steps.evaluate(super().validation_step, *arguments)

    def test_step(self, *arguments: object) -> object:
        return self.steps.evaluate(super().test_step, *arguments)

    # Collective calls

    def _is_among_processes(self) -> bool:
        return collectives.current is not None or self.lightning_module.trainer.predicting

    def reduce(self, tensor: Any, *arguments: object, **options: object) -> Any:
        if self._is_among_processes():
            return super().reduce(tensor, *arguments, **options)
        if not isinstance(tensor, torch.Tensor) or getattr(getattr(self, "steps", None), "is_replaying", False):
            return tensor
        return Exchange().merged("a reduction", {} if self.global_rank else {0: tensor})[0]

    def all_gather(self, tensor: torch.Tensor, *arguments: object, **options: object) -> Any:
        return super().all_gather(tensor, *arguments, **options) if self._is_among_processes() else tensor[None]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if collectives.current:
            return bool(super().reduce_boolean_decision(decision, all))
        decisions = set(Exchange().merged("a decision", {self.global_rank: bool(decision)}).values())
        return False not in decisions if all else True in decisions

    # Shards

    def lightning_module_state_dict(self) -> Any:
        saved = super().lightning_module_state_dict()
        return shards.whole(saved, is_needed=self.is_global_zero) if self._is_sharded else saved

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> Any:
        return shards.whole(super().optimizer_state(optimizer), is_needed=self.is_global_zero)

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        shards.cut_for_model(self.lightning_module, checkpoint["state_dict"])
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        pairs = zip(map(third_party.unwrapped, self.optimizers), checkpoint["optimizer_states"])
        super().load_optimizer_state_dict({"optimizer_states": [shards.cut_for_optimizer(*pair) for pair in pairs]})


def _clip(stock: object, optimizer: torch.optim.Optimizer, max_norm: float) -> None:
    clip_grad_norm_([parameter for group in optimizer.param_groups for parameter in group["params"]], max_norm)
