"""Exact repeats and resumes for the Hugging Face `Trainer`."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dist_repro.errors import ReproError, missing_extra, warn

try:
    import transformers
    from torch.utils.data import IterableDataset, RandomSampler
except ImportError as _error:
    raise missing_extra("dist_repro.integrations.transformers", "transformers", "transformers") from _error

from dist_repro.data.resumable import reader_of
from dist_repro.integrations import private, versions
from dist_repro.integrations.trainer_run import TrainerRun
from dist_repro.process import verify_plan
from dist_repro.startup import initialization
from dist_repro.storage import paths
from dist_repro.storage.local import LocalFolder
from dist_repro.torch.data.loader import DataLoader
from dist_repro.torch.state import third_party

__all__ = ["ReproTrainer"]

#: Our part of a checkpoint's folder.
_FILE = "dist_repro.bin"
_CALL = "Trainer.train()"

_INEXACT = {
    "auto_find_batch_size": "picks the batch size by free memory",
    "ignore_data_skip": "starts a resumed epoch again",
    "deepspeed": "hides its state and its order of sums",
    "fsdp": "shards the state in a way that only a Run can resume",
}


class ReproTrainer(private.RngStateHooks, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with `resume_from_checkpoint` exact from any step and with any number of workers.

    The seed is that of `dist_repro.init`, or else `args.seed`. The trace goes into `args.output_dir`.

    Args:
        trace: As for `Run`.
        exact: False resumes from a checkpoint with another seed, rank count or loader layout.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *rest: Any,
        trace: bool | range = True,
        exact: bool = True,
        **options: Any,
    ) -> None:
        versions.require("transformers", transformers.__version__, (5, 27))
        private.check_rng_state_hooks(transformers.Trainer)
        args = args or transformers.TrainingArguments("tmp_trainer")
        for name, reason in _INEXACT.items():
            if getattr(args, name, None):
                raise ReproError(f"ReproTrainer cannot be exact with {name}, which {reason}. Leave it out.")
        if verify_plan.current() is not None:
            args.output_dir = str(paths.to_write(args.output_dir).location)
            args.report_to, args.push_to_hub = [], False
        super().__init__(model, args, *rest, **options)
        third_party.refuse_inexact_modes(self.accelerator.state)
        if self.is_fsdp_enabled or args.n_gpu > 1:
            raise ReproError(
                "ReproTrainer needs DDP or one device. Start one process for each GPU with torchrun, without FSDP."
            )
        initialization.rejoin(args.seed)
        self._steps = _Steps(trace, exact)
        self.add_callback(self._steps)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        verifying = verify_plan.current() is not None
        if resume_from_checkpoint is True or verifying:
            newest = _newest_whole(Path(self.args.output_dir))
            resume_from_checkpoint = newest or not verifying
        steps = self._steps
        steps.trainer, steps.source, steps.run = self, resume_from_checkpoint, None
        try:
            result = super().train(resume_from_checkpoint, *args, **options)
            if steps.run is not None:
                steps.run.close()
            return result
        finally:
            steps.trainer = steps.run = None

    def get_train_dataloader(self) -> Any:
        dataset, args, collator = self.train_dataset, self.args, self.data_collator
        if dataset is None:
            raise ReproError("There is nothing to train on. Pass ReproTrainer(train_dataset=...).")
        if type(dataset).__module__.startswith("datasets.") and not isinstance(dataset, IterableDataset):
            dataset = private.without_unused_columns(self, dataset)
        else:
            collator = private.collator_without_unused_columns(self)
        if getattr(args, "train_sampling_strategy", None) == "batch_rebalance" or not args.dataloader_in_order:
            raise ReproError(
                "ReproTrainer has no exact form of batch_rebalance or dataloader_in_order=False. Leave it out."
            )
        sampler = None if isinstance(dataset, IterableDataset) else private.train_sampler(self, dataset)
        plain_shuffle = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(dataset)
        names = (
            "num_workers",
            "pin_memory",
            "persistent_workers",
            "multiprocessing_context",
            "prefetch_factor",
            "drop_last",
        )
        loader: DataLoader[Any] = DataLoader(
            dataset,
            batch_size=private.train_batch_size(self),
            collate_fn=collator,
            **({"shuffle": True} if plain_shuffle else {"sampler": sampler}),
            **{name: getattr(args, f"dataloader_{name}") for name in names},
        )
        return loader if transformers.trainer_utils.has_length(loader) else _Endless(loader)

    def get_resumed_dataloader(self, dataloader: Any, *_: Any, **__: Any) -> Any:
        """Ours is there already."""
        return dataloader

    def _save_repro_state(self, output_dir: str) -> None:
        if self._steps.run is not None:
            data = self._steps.run.export("Saving a checkpoint", accumulating=False)
            if self.args.should_save:
                Path(output_dir).mkdir(parents=True, exist_ok=True)
                LocalFolder(Path(output_dir)).write(_FILE, lambda: [data])


@dataclasses.dataclass
class _Endless:
    """Without a length the trainer cannot tell a resumed run's epoch, so it gets no `set_epoch` to call."""

    loader: DataLoader[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


def _newest_whole(output_dir: Path) -> str | None:
    """The trainer's state is the last file of a checkpoint to be written."""
    matches = (re.fullmatch(r"checkpoint-([0-9]+)", name) for name in LocalFolder(output_dir).names())
    for match in sorted(filter(None, matches), key=lambda match: -int(match[1])):
        with suppress(FileNotFoundError, ValueError):
            json.loads((output_dir / match[0] / "trainer_state.json").read_bytes())
            return str(output_dir / match[0])
        warn(f"The save of {output_dir / match[0]} was cut short, so the checkpoint before it is used.")
    return None


class _Steps(transformers.TrainerCallback):  # type: ignore[misc]
    """A step is one update, with all its micro-batches."""

    def __init__(self, trace: bool | range, exact: bool) -> None:
        self._trace, self._exact = trace, exact
        self.trainer: Any = None
        self.source: Any = None
        self.run: TrainerRun | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **context: Any) -> None:
        trainer, loader = self.trainer, context["train_dataloader"]
        loader = loader.loader if isinstance(loader, _Endless) else loader
        if not isinstance(loader, DataLoader):
            raise ReproError(
                "get_train_dataloader() must return a dist_repro.torch.DataLoader. It takes the same arguments."
            )
        parts = {
            "model": trainer.model_wrapped,
            "optimizer": third_party.unwrapped(trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "loader": loader,
        }
        save = functools.partial(setattr, control, "should_save", True)
        self.run = TrainerRun(args.output_dir, parts, trace=self._trace, save=save)
        if self.source:
            path = Path(self.source, _FILE)
            self.run.resume_from(_CALL, self.source, path.read_bytes() if path.exists() else None, exact=self._exact)
        else:
            self.run.start(_CALL)
        self._loader = loader

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        assert self.run is not None
        self.run.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **__: Any) -> None:
        assert self.run is not None
        self.run.end_step(may_save=not reader_of(self._loader).position.at_end())
