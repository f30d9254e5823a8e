"""Puts our loaders in the place of Lightning's training loaders, and keeps them in step with its epochs."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any, Callable

from torch.utils.data import DataLoader as StockLoader
from torch.utils.data import IterableDataset, SequentialSampler

from dist_repro.data import sharding
from dist_repro.data.reader import reader_of
from dist_repro.errors import ReproError
from dist_repro.integrations.lightning import private
from dist_repro.job import current
from dist_repro.torch.data.loader import DataLoader, converted, for_virtual_ranks

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Takeover:
    """Stands in for Lightning's function that rebuilds each loader around a DistributedSampler."""

    def __init__(self, trainer: Trainer, virtual_ranks: int | None) -> None:
        self._shards, self._virtual_ranks = private.shards_loaders(trainer), virtual_ranks
        self._overfits = bool(trainer.overfit_batches)
        #: A second `fit` with the same loader goes on where the first ended.
        self._made: weakref.WeakKeyDictionary[object, DataLoader[object]] = weakref.WeakKeyDictionary()
        #: The training loaders of this `fit` so far.
        self.count = 0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_made": {}}  # for strategies that spawn their ranks

    def __call__(self, stock: Callable[..., object], loader: object, shuffle: bool, mode: str) -> object:
        number, virtual_ranks = self.count, self._virtual_ranks
        if mode == "train":
            self.count += 1
        elif virtual_ranks and mode != "predict":
            return loader  # the strategy shares it out
        if isinstance(loader, DataLoader):
            reader, now = reader_of(loader), sharding.choose()
            if reader.sharding.spans_job and not reader.sharding.virtual and reader.sharding != now:
                reader.reshard(now)  # Lightning has started its ranks since the script made the loader
            return for_virtual_ranks(loader, virtual_ranks) if virtual_ranks and mode == "train" else loader
        if mode != "train" or not isinstance(loader, StockLoader):
            return stock(loader, shuffle=shuffle, mode=mode)
        if loader not in self._made:
            name = f"data {number}" if number else "data"
            self._made[loader] = converted(loader, name=name, **self._division(loader))
        return self._made[loader]

    def _division(self, loader: StockLoader[object]) -> dict[str, Any]:
        """The arguments that divide the data among the ranks as Lightning would have."""
        found: dict[str, Any] = {"virtual_ranks": self._virtual_ranks} if self._virtual_ranks else {}
        if (self._virtual_ranks or current().world_size) == 1:
            return found
        if not self._shards or isinstance(loader.dataset, IterableDataset):
            return found or {"presharded": True}
        in_sequence = loader.batch_size is not None and type(loader.sampler) is SequentialSampler
        return {**found, "shuffle": True} if in_sequence and not self._overfits else found


def _length_of(loader: DataLoader[object]) -> float:
    try:
        return max(1, len(loader))
    except TypeError:
        return math.inf


class TrainingLoaders:
    def __init__(self, trainer: Trainer, *, is_virtual: bool) -> None:
        loaders, mode = private.training_loaders(trainer)
        for loader in loaders:
            if not isinstance(loader, DataLoader):
                raise ReproError(
                    f"ReproCallback cannot restore the position of a {type(loader).__name__}. Train from torch's "
                    "DataLoader, or from dist_repro.torch.DataLoader."
                )
            if reader_of(loader).sharding.virtual and not is_virtual:
                raise ReproError(
                    "This loader has virtual ranks, and the strategy has none. Pass "
                    "Trainer(strategy=VirtualRanksStrategy(count))."
                )
        self._lengths = list(map(_length_of, loaders))
        self._is_stream = math.inf in self._lengths
        if self._is_stream and len(loaders) > 1:
            raise ReproError(
                "Lightning cannot resume a loader without a length that is combined with others. Combine the "
                "datasets into one, or use a Run."
            )
        if trainer.reload_dataloaders_every_n_epochs or not private.fetches_batch_by_batch(trainer):
            raise ReproError(
                "ReproCallback follows the same loaders, batch by batch. Leave out reload_dataloaders_every_n_epochs, "
                "and give training_step a batch instead of dataloader_iter."
            )
        if mode == "max_size" and len(set(self._lengths)) > 1:
            raise ReproError(
                "In mode 'max_size', Lightning's resume forgets which loaders have run out. Combine them with "
                "'max_size_cycle' or 'min_size'."
            )
        self.all: list[DataLoader[object]] = loaders
        self._trainer = trainer
        # A short loader starts again within one of Lightning's epochs, and each such pass is an epoch of its own.
        batches = 1 if self._is_stream else trainer.num_training_batches
        self._passes = [max(1, math.ceil(batches / length)) for length in self._lengths]
        if (fetcher := private.fetcher(trainer)).length is None:
            fetcher.prefetch_batches = 0  # it reads ahead only to see the end coming, which our loader tells
            iter(fetcher)

    def set_epoch(self, epoch: int) -> None:
        """Take the loaders to Lightning's epoch. One that has resumed in that epoch keeps its place."""
        for loader, passes in zip(self.all, self._passes):
            if loader.epoch // passes != epoch:
                loader.set_epoch(epoch * passes)

    def note_last_batch(self) -> None:
        if self._is_stream and reader_of(self.all[0]).passes.at_end():
            trainer = self._trainer
            private.fetcher(trainer).done = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True

    def check_place(self, epoch: int, batch: int) -> None:
        for loader, length, passes in zip(self.all, self._lengths, self._passes):
            their_epoch, cycle = divmod(loader.epoch, passes)
            if (ours := (their_epoch, (cycle and cycle * length) + loader.position - 1)) != (epoch, batch):
                raise ReproError(
                    f"Lightning is at epoch {epoch}, batch {batch}, and the loader at epoch {ours[0]}, batch "
                    f"{ours[1]}, so this run would not be exact. Resume from a checkpoint that was saved at the end of "
                    "a batch, a validation or an epoch."
                )
