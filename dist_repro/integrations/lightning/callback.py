"""`ReproCallback`, which hands Lightning's hooks to a `Fit`."""

from __future__ import annotations

import functools
import os
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable

import torch

from dist_repro.errors import ReproError
from dist_repro.integrations.lightning import private, saves
from dist_repro.integrations.lightning.fit import Fit, Loaded
from dist_repro.integrations.lightning.loaders import Takeover
from dist_repro.integrations.lightning.packages import Callback, package_of
from dist_repro.integrations.lightning.strategy import count_of
from dist_repro.integrations.private import require_version
from dist_repro.integrations.shadows import nothing, wrapped
from dist_repro.process import overrides
from dist_repro.run import differences
from dist_repro.startup import initialization, unseeded

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import Strategy


class ReproCallback(Callback):  # type: ignore[misc]
    """Makes each training batch a step, and adds what an exact resume needs to Lightning's own checkpoints.

    It puts our loaders in the place of stock training loaders. The trace goes beside the checkpoints.

    Args:
        trace: As for `Run`.
        exact: False resumes from a checkpoint with another seed, rank count or loader layout.
    """

    def __init__(self, *, trace: bool | range = True, exact: bool = True) -> None:
        self._trace, self._exact = trace, exact
        self._fit: Fit | None = None
        self._loaded: Loaded | None = None
        self._shadows = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pl = package_of(trainer)
        require_version("lightning", pl.__version__, (2, 5), newest_major=2)
        _check_strategy(trainer.strategy, pl.strategies)
        unseeded.refuse([pl_module] if stage == "fit" else [])
        seed = os.environ.get("PL_GLOBAL_SEED")  # from seed_everything
        initialization.rejoin(None if seed is None else int(seed))
        private.wrap_loader_preparation(trainer, lambda: Takeover(trainer, count_of(trainer))).count = 0
        if stage == "fit":
            self._fit = self._loaded = None
            self._is_exact = differences.is_exact(self._exact)
            if overrides.current() is not None:
                saves.redirect_to_scratch(trainer)
            self._shadows.close()
            sanity_check, withheld = private.withhold_sanity_check(trainer)
            self._shadows.enter_context(withheld)
            if trainer.precision == "64-true":
                load = functools.partial(_load_in_double_precision, pl_module)
                self._shadows.enter_context(wrapped(trainer.strategy, load_model_state_dict=load))
            self._shadows.enter_context(
                wrapped(trainer.fit_loop, run=lambda stock: self._train(stock, trainer, sanity_check))
            )

    def _train(self, stock: Callable[[], None], trainer: Trainer, sanity_check: Callable[[], None]) -> None:
        if self not in trainer.callbacks:  # the Tuner is trying something out
            return stock()
        self._shadows.close()
        if any(map(torch.nn.parameter.is_lazy, trainer.lightning_module.parameters())):
            sanity_check()  # it gives lazy layers their shapes
            sanity_check = nothing
        loop = trainer.fit_loop
        loop.setup_data()
        if loop.max_batches == 0 or not trainer.limit_train_batches or (self._loaded is None and loop.skip):
            return sanity_check()
        self._fit = Fit(trainer, self._loaded, trace=self._trace, exact=self._is_exact)
        return self._fit.train(stock, sanity_check)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            stored = checkpoint.get(saves.KEY)
            self._loaded = Loaded(str(trainer.ckpt_path), None if stored is None else stored.cpu().numpy().tobytes())
            # That is rank 0's position, and each rank gets its own from us.
            checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", None)
            if self._is_exact:
                saves.keep_best_models(trainer, checkpoint)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._fit is not None
        self._fit.loaders.set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        assert self._fit is not None
        self._fit.run.begin_step()
        self._fit.loaders.note_last_batch()
        if self._is_exact:
            self._fit.loaders.check_place(trainer.current_epoch, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        assert self._fit is not None
        self._fit.end_step()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.validation_begins()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and (data := self._fit.export()):
            checkpoint[saves.KEY] = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.run.close()


def _load_in_double_precision(module: LightningModule, stock: Callable[..., None], *given: Any, **options: Any) -> None:
    """Lightning converts the module only after loading, which would round the weights."""
    module.double()
    stock(*given, **options)


def _check_strategy(strategy: Strategy, known: ModuleType) -> None:
    name = type(strategy).__name__
    if isinstance(strategy, known.ModelParallelStrategy):
        if strategy.device_mesh["tensor_parallel"].size() > 1:
            raise ReproError(
                "ReproCallback gives each rank its own batches and dropout, which tensor parallelism must share. Pass "
                "tensor_parallel_size=1, or use a Run."
            )
    elif not isinstance(strategy, (known.SingleDeviceStrategy, known.DDPStrategy)) or (
        strategy.handles_gradient_accumulation or "XLA" in name
    ):
        raise ReproError(
            f"ReproCallback cannot make {name} exact, because it can neither save that strategy's state nor fix its "
            "order of sums. Use one device, DDP, VirtualRanksStrategy, or FSDP2 through ModelParallelStrategy."
        )
