"""Exact repeats and resumes for Lightning's `Trainer`."""

from __future__ import annotations

import functools
import importlib.util
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dist_repro.errors import ReproError, missing_extra, warn

try:
    import torch

    if "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None:
        from pytorch_lightning import Callback
    else:
        from lightning.pytorch import Callback
except ImportError as _error:
    raise missing_extra("dist_repro.integrations.lightning", "lightning", "lightning") from _error

from dist_repro.integrations import private, versions
from dist_repro.integrations.lightning_loaders import Takeover, TrainingLoaders
from dist_repro.integrations.requeue import DelayedHandler
from dist_repro.integrations.trainer_run import TrainerRun, trainer_run
from dist_repro.process import overrides
from dist_repro.startup import initialization
from dist_repro.storage import paths

__all__ = ["ReproCallback"]

#: Lightning comes under two names. A trainer of either takes a callback of the other.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
#: Where our part lies in a checkpoint.
_KEY = "dist_repro"
_CALL = "Trainer.fit()"
_VERIFY_CHECKPOINT = "newest.ckpt"


def _package_of(trainer: Any) -> Any:
    modules = [cls.__module__ for cls in type(trainer).__mro__]
    return next(sys.modules[name] for name in _PACKAGES if any(one.startswith(f"{name}.") for one in modules))


class ReproCallback(Callback):  # type: ignore[misc]
    """Makes each training batch a step, and adds what an exact resume needs to Lightning's own checkpoints.

    It puts our loaders in the place of stock training loaders. The trace goes beside the checkpoints.

    Args:
        trace: As for `Run`.
        exact: False resumes from a checkpoint with another seed, rank count or loader layout.
    """

    def __init__(self, *, trace: bool | range = True, exact: bool = True) -> None:
        self._trace, self._exact = trace, exact
        self._run: TrainerRun | None = None
        self._loaded: tuple[str, bytes | None] | None = None
        self._check_place = False
        self._requeue: DelayedHandler | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        pl = _package_of(trainer)
        versions.require("lightning", pl.__version__, (2, 5), newest_major=2)
        _check_strategy(trainer.strategy, pl.strategies)
        seed = os.environ.get("PL_GLOBAL_SEED")  # from seed_everything
        initialization.rejoin(None if seed is None else int(seed))
        private.wrap_loader_preparation(trainer, lambda: Takeover(trainer)).count = 0
        if stage == "fit":
            self._run = self._loaded = None
            if overrides.current() is not None:
                _redirect_to_scratch(trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            stored = checkpoint.get(_KEY)
            self._loaded = str(trainer.ckpt_path), None if stored is None else stored.cpu().numpy().tobytes()
            # That is rank 0's position, and each rank gets its own from us.
            checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._loaders = TrainingLoaders(trainer)
        state = {"model": trainer.strategy.model, **_numbered("loader", self._loaders.all)}
        state["scaler"] = getattr(trainer.precision_plugin, "scaler", None)
        state.update(_numbered("optimizer", trainer.optimizers))
        state.update(_numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs]))
        home = _home(trainer)
        save = functools.partial(trainer.save_checkpoint, f"{home}/{_VERIFY_CHECKPOINT}")
        self._run = run = trainer_run(home, state, trace=self._trace, save=save, shards=True)
        if self._loaded is None:  # a trainer that goes on has taken steps already, whose streams must not come again
            run.start(_CALL, trainer.fit_loop.epoch_loop.batch_progress.total.completed)
        else:
            run.resume_from(_CALL, *self._loaded, exact=self._exact)
            _warn_of_skipped_hooks(trainer, pl_module)
        self._check_place = self._exact
        number = _requeue_signal(trainer)
        self._requeue = None if number is None else DelayedHandler(number, _CALL, run.core.progress.steps_done)
        self._loaders.set_epoch(trainer.current_epoch)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._loaders.set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        assert self._run is not None
        self._run.begin_step()
        if self._check_place:
            self._loaders.check_place(trainer.current_epoch, batch_idx)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        assert self._run is not None
        if isinstance(outputs, Mapping) and "loss" in outputs:
            self._run.core.log({"loss": outputs["loss"]})
        self._run.end_step(may_save=not trainer.is_last_batch)
        if self._requeue is not None:
            self._requeue.step_ended(self._run.core.progress.steps_done, may_save=not trainer.is_last_batch)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._run is not None
        self._run.end_step()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run is not None:
            data = self._run.export("Trainer.save_checkpoint()")
            checkpoint[_KEY] = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.close()


def _check_strategy(strategy: Any, known: Any) -> None:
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
            "order of sums. Use one device, DDP, or FSDP2 through ModelParallelStrategy."
        )


def _requeue_signal(trainer: Any) -> int | None:
    """The signal on which Lightning saves and requeues a SLURM job, if it has set a handler for that."""
    environment = private.cluster_environment(trainer)
    if not getattr(environment, "auto_requeue", False):
        return None
    number = int(environment.requeue_signal or signal.SIGUSR1)
    return number if callable(signal.getsignal(number)) else None


def _numbered(name: str, items: list[Any]) -> dict[str, Any]:
    return {f"{name} {index}" if index else name: item for index, item in enumerate(items)}


def _warn_of_skipped_hooks(trainer: Any, module: Any) -> None:
    loop, is_overridden = trainer.fit_loop.epoch_loop, _package_of(trainer).utilities.model_helpers.is_overridden
    hooks = [name for name in ("on_train_epoch_end", "on_train_epoch_start") if is_overridden(name, module)]
    if hooks and loop.restarted_on_train_batch_end and loop.batch_progress.is_last_batch:
        warn(
            f"This checkpoint was saved on an epoch's last batch, and Lightning resumes it without calling "
            f"{' and '.join(hooks)}. If that changes the training, the resume is not exact: use another checkpoint."
        )


def _home(trainer: Any) -> str:
    if overrides.current() is not None:
        return str(paths.to_write(trainer.default_root_dir).location)
    return str(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir or trainer.default_root_dir)


def _redirect_to_scratch(trainer: Any) -> None:
    """Under `dist-repro verify`, all that Lightning writes and resumes from is in the scratch directory."""
    home = Path(_home(trainer))
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        callback.dirpath = str(home / f"lightning-{number}")
    trainer.loggers = [_package_of(trainer).loggers.logger.DummyLogger()] if trainer.loggers else []
    save, newest = trainer.strategy.save_checkpoint, home / _VERIFY_CHECKPOINT

    def save_twice(checkpoint: dict[str, Any], path: Any, **options: Any) -> None:
        if home in Path(path).parents:
            save(dict(checkpoint), path, **options)
        if _KEY in checkpoint and Path(path) != newest:
            save(checkpoint, newest, **options)

    trainer.strategy.save_checkpoint = save_twice
    private.choose_checkpoint(trainer, lambda: newest if newest.exists() else None)
