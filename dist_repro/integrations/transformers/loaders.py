"""Puts our loader in the place of the Trainer's training loader."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import transformers
from torch.utils.data import IterableDataset, RandomSampler

from dist_repro.data.reader import reader_of
from dist_repro.errors import ReproError
from dist_repro.integrations.transformers import private
from dist_repro.job import current
from dist_repro.torch.data.loader import DataLoader

#: The name of a loader that has not been given one.
_UNNAMED = "data"
_TRANSPORT = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "multiprocessing_context",
    "prefetch_factor",
    "drop_last",
)


def build(trainer: transformers.Trainer) -> DataLoader[object]:
    """Our loader, as the Trainer would have built its own."""
    dataset, args, collator = trainer.train_dataset, trainer.args, trainer.data_collator
    if dataset is None:
        raise ReproError("There is nothing to train on. Pass ReproTrainer(train_dataset=...).")
    if type(dataset).__module__.startswith("datasets.") and not isinstance(dataset, IterableDataset):
        dataset = private.without_unused_columns(trainer, dataset)
    else:
        collator = private.collator_without_unused_columns(trainer)
    rebalances = getattr(args, "train_sampling_strategy", None) == "batch_rebalance"
    if rebalances or not getattr(args, "dataloader_in_order", True):
        raise ReproError(
            "ReproTrainer cannot be exact with batch_rebalance or dataloader_in_order=False. Leave it out."
        )
    sampler = None if isinstance(dataset, IterableDataset) else private.train_sampler(trainer, dataset)
    plain_shuffle = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(dataset)
    transport: dict[str, Any] = {name: getattr(args, f"dataloader_{name}", None) for name in _TRANSPORT}
    return DataLoader(
        dataset,
        batch_size=private.train_batch_size(trainer),
        collate_fn=collator,
        **({"shuffle": True} if plain_shuffle else {"sampler": sampler}),
        **transport,
    )


def data_seed(args: transformers.TrainingArguments) -> int | None:
    """The seed that the arguments choose for the data, unless that is the job's own."""
    is_chosen = args.seed != transformers.TrainingArguments.seed
    seed = args.seed if args.data_seed is None and is_chosen else args.data_seed
    return None if seed == current().seed else seed


def name_for(args: transformers.TrainingArguments) -> str:
    """A loader's name keys its order and its augmentation."""
    return _UNNAMED if data_seed(args) is None else f"{_UNNAMED} of seed {data_seed(args)}"


def rename(loader: DataLoader[object], name: str) -> None:
    if reader_of(loader).name == _UNNAMED:
        reader_of(loader).name = name


@dataclasses.dataclass
class Endless:
    """Hides the `set_epoch` of a loader without a length, which counts its epochs better than the Trainer does."""

    loader: DataLoader[object]

    def __iter__(self) -> Iterator[object]:
        return iter(self.loader)
