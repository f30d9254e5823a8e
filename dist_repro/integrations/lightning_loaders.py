"""Puts our loaders in the place of Lightning's training loaders, and keeps them at Lightning's epoch and batch."""

from __future__ import annotations

import weakref
from typing import Any

from torch.utils import data

from dist_repro.data import sharding
from dist_repro.data.resumable import reader_of
from dist_repro.errors import ReproError
from dist_repro.integrations import private
from dist_repro.job import current
from dist_repro.torch.data.loader import DataLoader, converted


class Takeover:
    """Stands in for Lightning's function that rebuilds each loader around a DistributedSampler."""

    def __init__(self, trainer: Any) -> None:
        self._shards = private.shards_loaders(trainer)
        self._overfits = bool(trainer.overfit_batches)
        #: A second `fit` with the same loader goes on where the first ended.
        self._made: weakref.WeakKeyDictionary[Any, DataLoader[Any]] = weakref.WeakKeyDictionary()
        #: The training loaders of this `fit` so far.
        self.count = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": {}}  # for strategies that spawn their ranks

    def __call__(self, stock: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
        number = self.count
        if mode == "train":
            self.count += 1
        if isinstance(loader, DataLoader):
            reader, now = reader_of(loader), sharding.choose()
            if reader.sharding.spans_job and not reader.sharding.virtual and reader.sharding != now:
                reader.reshard(now)  # Lightning has started its ranks since the script made the loader
            return loader
        if mode != "train" or not isinstance(loader, data.DataLoader):
            return stock(loader, shuffle=shuffle, mode=mode)
        if loader not in self._made:
            name = f"data {number}" if number else "data"
            self._made[loader] = converted(loader, name=name, **self._division(loader))
        return self._made[loader]

    def _division(self, loader: Any) -> dict[str, Any]:
        """The arguments that divide the data among the ranks as Lightning would have."""
        if current().world_size == 1:
            return {}
        if not self._shards or isinstance(loader.dataset, data.IterableDataset):
            return {"presharded": True}
        in_sequence = loader.batch_size is not None and type(loader.sampler) is data.SequentialSampler
        return {"shuffle": True} if in_sequence and not self._overfits else {}


class TrainingLoaders:
    def __init__(self, trainer: Any) -> None:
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
        self.all: list[DataLoader[Any]] = loaders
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
