"""Exact repeats and resumes for Lightning's `Trainer`."""

from __future__ import annotations

import functools
import importlib.util
import os
import signal
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Callable

from dist_repro.errors import ReproError, missing_extra, warn

try:
    import torch
    from torch.utils.data import DataLoader as StockLoader
    from torch.utils.data import IterableDataset, SequentialSampler

    if "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None:
        from pytorch_lightning import Callback
    else:
        from lightning.pytorch import Callback
except ImportError as _error:
    raise missing_extra("dist_repro.integrations.lightning", "lightning", "lightning") from _error

from dist_repro.cluster import sync_point
from dist_repro.data import sharding
from dist_repro.data.reader import reader_of
from dist_repro.integrations import private
from dist_repro.integrations.trainer_run import TrainerRun, trainer_run
from dist_repro.job import current
from dist_repro.process import overrides
from dist_repro.startup import initialization
from dist_repro.storage import paths
from dist_repro.torch.data.loader import DataLoader, converted

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import Strategy

__all__ = ["ReproCallback"]

#: Lightning comes under two names. A trainer of either takes a callback of the other.
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
#: Where our part lies in a checkpoint.
_KEY = "dist_repro"
_CALL = "Trainer.fit()"
_VERIFY_CHECKPOINT = "newest.ckpt"


def _package_of(trainer: Trainer) -> ModuleType:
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
        self._requeue: _DelayedHandler | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        pl = _package_of(trainer)
        private.require_version("lightning", pl.__version__, (2, 5), newest_major=2)
        _check_strategy(trainer.strategy, pl.strategies)
        seed = os.environ.get("PL_GLOBAL_SEED")  # from seed_everything
        initialization.rejoin(None if seed is None else int(seed))
        private.wrap_loader_preparation(trainer, lambda: _Takeover(trainer)).count = 0
        if stage == "fit":
            self._run = self._loaded = None
            if overrides.current() is not None:
                _redirect_to_scratch(trainer)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            stored = checkpoint.get(_KEY)
            self._loaded = str(trainer.ckpt_path), None if stored is None else stored.cpu().numpy().tobytes()
            # That is rank 0's position, and each rank gets its own from us.
            checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loaders = _TrainingLoaders(trainer)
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
        self._requeue = None if number is None else _DelayedHandler(number, run.core.progress.steps_done)
        self._loaders.set_epoch(trainer.current_epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loaders.set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        assert self._run is not None
        self._run.begin_step()
        if self._check_place:
            self._loaders.check_place(trainer.current_epoch, batch_idx)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        assert self._run is not None
        if isinstance(outputs, Mapping) and "loss" in outputs:
            self._run.core.log({"loss": outputs["loss"]})
        self._run.end_step(may_save=not trainer.is_last_batch)
        if self._requeue is not None:
            self._requeue.step_ended(self._run.core.progress.steps_done, may_save=not trainer.is_last_batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._run is not None
        self._run.end_step()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._run is not None:
            data = self._run.export("Trainer.save_checkpoint()")
            checkpoint[_KEY] = torch.frombuffer(bytearray(data), dtype=torch.uint8)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.close()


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
            "order of sums. Use one device, DDP, or FSDP2 through ModelParallelStrategy."
        )


def _numbered(name: str, items: Sequence[object]) -> dict[str, object]:
    return {f"{name} {index}" if index else name: item for index, item in enumerate(items)}


def _warn_of_skipped_hooks(trainer: Trainer, module: LightningModule) -> None:
    loop, is_overridden = trainer.fit_loop.epoch_loop, _package_of(trainer).utilities.model_helpers.is_overridden
    hooks = [name for name in ("on_train_epoch_end", "on_train_epoch_start") if is_overridden(name, module)]
    if hooks and loop.restarted_on_train_batch_end and loop.batch_progress.is_last_batch:
        warn(
            f"This checkpoint was saved on an epoch's last batch, and Lightning resumes it without calling "
            f"{' and '.join(hooks)}. If that changes the training, the resume is not exact: use another checkpoint."
        )


def _home(trainer: Trainer) -> str:
    if overrides.current() is not None:
        return str(paths.to_write(trainer.default_root_dir).location)
    return str(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir or trainer.default_root_dir)


def _redirect_to_scratch(trainer: Trainer) -> None:
    """Under `dist-repro verify`, all that Lightning writes and resumes from is in the scratch directory."""
    home = Path(_home(trainer))
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        callback.dirpath = str(home / f"lightning-{number}")
    trainer.loggers = [_package_of(trainer).loggers.logger.DummyLogger()] if trainer.loggers else []
    save, newest = trainer.strategy.save_checkpoint, home / _VERIFY_CHECKPOINT

    def save_twice(checkpoint: dict[str, Any], path: str | Path, **options: object) -> None:
        if home in Path(path).parents:
            save(dict(checkpoint), path, **options)
        if _KEY in checkpoint and Path(path) != newest:
            save(checkpoint, newest, **options)

    trainer.strategy.save_checkpoint = save_twice
    private.choose_checkpoint(trainer, lambda: newest if newest.exists() else None)


# The training loaders


class _Takeover:
    """Stands in for Lightning's function that rebuilds each loader around a DistributedSampler."""

    def __init__(self, trainer: Trainer) -> None:
        self._shards = private.shards_loaders(trainer)
        self._overfits = bool(trainer.overfit_batches)
        #: A second `fit` with the same loader goes on where the first ended.
        self._made: weakref.WeakKeyDictionary[object, DataLoader[object]] = weakref.WeakKeyDictionary()
        #: The training loaders of this `fit` so far.
        self.count = 0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_made": {}}  # for strategies that spawn their ranks

    def __call__(self, stock: Callable[..., object], loader: object, shuffle: bool, mode: str) -> object:
        number = self.count
        if mode == "train":
            self.count += 1
        if isinstance(loader, DataLoader):
            reader, now = reader_of(loader), sharding.choose()
            if reader.sharding.spans_job and not reader.sharding.virtual and reader.sharding != now:
                reader.reshard(now)  # Lightning has started its ranks since the script made the loader
            return loader
        if mode != "train" or not isinstance(loader, StockLoader):
            return stock(loader, shuffle=shuffle, mode=mode)
        if loader not in self._made:
            name = f"data {number}" if number else "data"
            self._made[loader] = converted(loader, name=name, **self._division(loader))
        return self._made[loader]

    def _division(self, loader: StockLoader[object]) -> dict[str, Any]:
        """The arguments that divide the data among the ranks as Lightning would have."""
        if current().world_size == 1:
            return {}
        if not self._shards or isinstance(loader.dataset, IterableDataset):
            return {"presharded": True}
        in_sequence = loader.batch_size is not None and type(loader.sampler) is SequentialSampler
        return {"shuffle": True} if in_sequence and not self._overfits else {}


class _TrainingLoaders:
    def __init__(self, trainer: Trainer) -> None:
        loaders, mode = private.training_loaders(trainer)
        for loader in loaders:
            if not isinstance(loader, DataLoader):
                raise ReproError(
                    f"ReproCallback cannot restore the position of a {type(loader).__name__}. Train from torch's "
                    "DataLoader, or from dist_repro.torch.DataLoader."
                )
            if reader_of(loader).sharding.virtual:
                raise ReproError(
                    "Lightning's loop cannot give virtual ranks their turns. Leave virtual_ranks= out, or use a Run."
                )
        if not private.knows_length(trainer):
            raise ReproError(
                "Lightning reads a loader without a length one batch ahead, so its position cannot be saved. Use a "
                "dataset with a length, or a Run."
            )
        if trainer.reload_dataloaders_every_n_epochs or not private.fetches_batch_by_batch(trainer):
            raise ReproError(
                "ReproCallback follows the same loaders, batch by batch. Leave out reload_dataloaders_every_n_epochs, "
                "and give training_step a batch instead of dataloader_iter."
            )
        if mode == "max_size" and len(set(map(len, loaders))) > 1:
            raise ReproError(
                "In mode 'max_size', Lightning's resume forgets which loaders have run out. Combine them with "
                "'max_size_cycle' or 'min_size'."
            )
        self.all: list[DataLoader[object]] = loaders
        # A short loader starts again within one of Lightning's epochs, and each such pass is an epoch of its own.
        self._lengths = [max(1, len(loader)) for loader in loaders]
        self._passes = [max(1, -(-trainer.num_training_batches // length)) for length in self._lengths]

    def set_epoch(self, epoch: int) -> None:
        """Take the loaders to Lightning's epoch. One that has resumed in that epoch keeps its place."""
        for loader, passes in zip(self.all, self._passes):
            if loader.epoch // passes != epoch:
                loader.set_epoch(epoch * passes)

    def check_place(self, epoch: int, batch: int) -> None:
        for loader, length, passes in zip(self.all, self._lengths, self._passes):
            their_epoch, cycle = divmod(loader.epoch, passes)
            if (ours := (their_epoch, cycle * length + loader.position - 1)) != (epoch, batch):
                raise ReproError(
                    f"Lightning is at epoch {epoch}, batch {batch}, and the loader at epoch {ours[0]}, batch "
                    f"{ours[1]}, so this run would not be exact. Resume from a checkpoint that was saved at the end of "
                    "a batch, a validation or an epoch."
                )


# Requeueing under SLURM


def _requeue_signal(trainer: Trainer) -> int | None:
    """The signal on which Lightning saves and requeues a SLURM job, if it has set a handler for that."""
    environment = private.cluster_environment(trainer)
    if not getattr(environment, "auto_requeue", False):
        return None
    number = int(environment.requeue_signal or signal.SIGUSR1)
    return number if callable(signal.getsignal(number)) else None


class _DelayedHandler:
    """Calls Lightning's SLURM handler between steps.

    By itself that handler saves wherever the signal finds it, and a checkpoint from inside a step cannot resume.
    """

    def __init__(self, number: int, steps_done: int) -> None:
        """Collective. It takes the place of the signal's handler."""
        self._number, self._heard, self._due = number, False, False
        self._sync_point = sync_point.arrange(initialization.cluster(), _CALL, steps_done)
        self._handler: Any = signal.signal(number, self._hear)

    def _hear(self, *_: object) -> None:
        self._heard = True
        self._sync_point.request()

    def step_ended(self, steps_done: int, *, may_save: bool) -> None:
        self._due |= bool(self._sync_point.reached(steps_done, lambda: ["signal"] if self._heard else []))
        if self._due and may_save:
            self._heard = self._due = False
            self._handler(self._number, None)
