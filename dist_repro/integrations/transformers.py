"""Exact repeats and resumes for the Hugging Face `Trainer`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, TypeVar, cast

from dist_repro.errors import ReproError, missing_extra, warn

try:
    import transformers
    from torch.utils.data import IterableDataset, RandomSampler
except ImportError as _error:
    raise missing_extra("dist_repro.integrations.transformers", "transformers", "transformers") from _error

from dist_repro.data.reader import reader_of
from dist_repro.integrations import private
from dist_repro.integrations.trainer_run import TrainerRun, trainer_run
from dist_repro.integrations.trainer_state import TrainerEntry
from dist_repro.process import overrides
from dist_repro.startup import initialization
from dist_repro.state import agreement
from dist_repro.storage import paths
from dist_repro.storage.local import LocalFolder
from dist_repro.torch.data.loader import DataLoader, converted
from dist_repro.torch.state import third_party

__all__ = ["ReproTrainer", "reproducible"]

T = TypeVar("T")

#: Our part of a checkpoint's folder.
_FILE = "dist_repro.bin"
_CALL = "Trainer.train()"

_INEXACT = {
    "auto_find_batch_size": "picks the batch size by free memory",
    "ignore_data_skip": "starts a resumed epoch again",
    "deepspeed": "hides its state and its order of sums",
    "fsdp": "shards the state in a way that only a Run can resume",
}


def _prepare(args: transformers.TrainingArguments) -> None:
    for name, reason in _INEXACT.items():
        if getattr(args, name, None):
            raise ReproError(f"ReproTrainer cannot be exact with {name}, which {reason}. Leave it out.")
    if overrides.current() is not None:
        args.output_dir = str(paths.to_write(args.output_dir).location)
        args.report_to, args.push_to_hub = [], False


def _hidden_overrider(cls: type, names: Iterable[str]) -> tuple[str, str] | None:
    """A class between ours and the Trainer that has one of these methods, and the method."""
    bases = cls.__mro__[cls.__mro__.index(private.RngStateHooks) + 1 : cls.__mro__.index(transformers.Trainer)]
    return next(((base.__name__, name) for base in bases for name in names if name in vars(base)), None)


class ReproTrainer(private.RngStateHooks, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with `resume_from_checkpoint` exact from any step and with any number of workers.

    The seed is that of `dist_repro.init`, or else `args.seed`. The trace goes into `args.output_dir`.

    Args:
        trace: As for `Run`.
        exact: False resumes from a checkpoint with another seed, rank count or loader layout.
    """

    def __init__(self, *arguments: object, trace: bool | range = True, exact: bool = True, **options: object) -> None:
        private.require_version("transformers", transformers.__version__, (4, 57), newest_major=5)
        for name in private.RNG_STATE_HOOKS:
            private.need(transformers.Trainer, name)
        if hidden := _hidden_overrider(type(self), (*private.RNG_STATE_HOOKS, "get_resumed_dataloader")):
            raise ReproError(
                "{} overrides {}(), which dist_repro replaces, since it restores the generators and the loader itself. "
                "Remove that override.".format(*hidden)
            )
        for argument in (*arguments, *options.values()):
            if isinstance(argument, transformers.TrainingArguments):
                _prepare(argument)
        super().__init__(*arguments, **options)
        _prepare(self.args)  # the trainer may have made them itself
        third_party.refuse_inexact_modes(self.accelerator.state)
        if self.is_fsdp_enabled or self.args.n_gpu > 1:
            raise ReproError(
                "ReproTrainer needs DDP or one device. Start one process for each GPU with torchrun, without FSDP."
            )
        initialization.rejoin(self.args.seed)
        self._repro_steps = _Steps(trace, exact)
        self.add_callback(self._repro_steps)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: object, **options: object
    ) -> transformers.trainer_utils.TrainOutput:
        if resume_from_checkpoint is True or overrides.current() is not None:
            resume_from_checkpoint = _newest_whole(Path(self.args.output_dir))
        steps, make_loader = self._repro_steps, self.get_train_dataloader
        steps.trainer, steps.source, steps.run = self, resume_from_checkpoint, None
        # On the instance it comes before every subclass's method, whatever the order of the bases.
        patched = vars(self).get("get_train_dataloader")
        self.__dict__["get_train_dataloader"] = lambda: _taken_over(make_loader())
        try:
            with private.not_skipping_batches(transformers.trainer):
                result = super().train(resume_from_checkpoint, *args, **options)
            if steps.run is not None:
                steps.run.close()
            return result
        finally:
            steps.trainer = steps.run = None
            del self.get_train_dataloader
            if patched:
                self.__dict__["get_train_dataloader"] = patched

    def get_train_dataloader(self) -> Any:
        if _hidden_overrider(type(self), private.LOADER_HOOKS):
            return super().get_train_dataloader()
        dataset, args, collator = self.train_dataset, self.args, self.data_collator
        if dataset is None:
            raise ReproError("There is nothing to train on. Pass ReproTrainer(train_dataset=...).")
        if type(dataset).__module__.startswith("datasets.") and not isinstance(dataset, IterableDataset):
            dataset = private.without_unused_columns(self, dataset)
        else:
            collator = private.collator_without_unused_columns(self)
        rebalances = getattr(args, "train_sampling_strategy", None) == "batch_rebalance"
        if rebalances or not getattr(args, "dataloader_in_order", True):
            raise ReproError(
                "ReproTrainer cannot be exact with batch_rebalance or dataloader_in_order=False. Leave it out."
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
        transport: dict[str, Any] = {name: getattr(args, f"dataloader_{name}", None) for name in names}
        loader: DataLoader[object] = DataLoader(
            dataset,
            batch_size=private.train_batch_size(self),
            collate_fn=collator,
            **({"shuffle": True} if plain_shuffle else {"sampler": sampler}),
            **transport,
        )
        return _taken_over(loader)

    def get_resumed_dataloader(self, dataloader: T, *_: object, **__: object) -> T:
        """Skip no batch, since our loader is restored to its position."""
        return dataloader

    def _save_repro_state(self, output_dir: str) -> None:
        if self._repro_steps.run is not None:
            data = self._repro_steps.run.export("Saving a checkpoint")
            if self.args.should_save:
                Path(output_dir).mkdir(parents=True, exist_ok=True)
                LocalFolder(Path(output_dir)).write(_FILE, lambda: [data])


def _with_our_options(init: Callable[..., None]) -> inspect.Signature:
    signature = inspect.signature(init)
    ours = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=True)
        for name in ("trace", "exact")
        if name not in signature.parameters
    ]
    return signature.replace(parameters=sorted([*signature.parameters.values(), *ours], key=lambda one: one.kind))


@functools.cache
def reproducible(cls: type[T]) -> type[T]:
    """An exact subclass of any `Trainer` class. It takes the same arguments, and those of `ReproTrainer`."""
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise ReproError(f"reproducible() got {cls!r:.100}. Pass a Trainer class, as in reproducible(SFTTrainer)(...).")
    if issubclass(ReproTrainer, cls) or issubclass(cls, ReproTrainer):
        return cast("type[T]", cls if issubclass(cls, ReproTrainer) else ReproTrainer)

    def __init__(self: ReproTrainer, *arguments: object, **options: Any) -> None:
        ReproTrainer.__init__(self, *arguments, **options)

    vars(__init__)["__signature__"] = _with_our_options(cls.__init__)
    return type(cls.__name__, (ReproTrainer, cls), {"__init__": __init__, "__doc__": cls.__doc__})


def _taken_over(loader: Any) -> DataLoader[object] | _Endless:
    if isinstance(loader, _Endless):
        return loader
    ours = converted(loader)
    return ours if transformers.trainer_utils.has_length(ours) else _Endless(ours)


@dataclasses.dataclass
class _Endless:
    """Hides the `set_epoch` of a loader without a length, since the trainer cannot tell such a resumed run's epoch."""

    loader: DataLoader[object]

    def __iter__(self) -> Iterator[object]:
        return iter(self.loader)


def _newest_whole(output_dir: Path) -> str | None:
    """The newest checkpoint that has its trainer_state.json, which is the last file to be written."""
    matches = (re.fullmatch(r"checkpoint-([0-9]+)", name) for name in LocalFolder(output_dir).names())
    for match in sorted(filter(None, matches), key=lambda match: -int(match[1])):
        with suppress(FileNotFoundError, ValueError):
            json.loads((output_dir / match[0] / "trainer_state.json").read_bytes())
            return str(output_dir / match[0])
        warn(f"The save of {output_dir / match[0]} was cut short, so the checkpoint before it is used.")
    return None


class _Steps(transformers.TrainerCallback):  # type: ignore[misc]
    """The callback that makes each update, with all its micro-batches, a step."""

    def __init__(self, trace: bool | range, exact: bool) -> None:
        self._trace, self._exact = trace, exact
        self.trainer: ReproTrainer | None = None
        #: The checkpoint's folder, if training resumes.
        self.source: Any = None
        self.run: TrainerRun | None = None

    def on_train_begin(
        self, args: transformers.TrainingArguments, state: object, control: object, **context: Any
    ) -> None:
        assert self.trainer is not None
        trainer, loader = self.trainer, context["train_dataloader"]
        loader = loader.loader if isinstance(loader, _Endless) else loader
        parts = {
            "model": trainer.model_wrapped,
            "optimizer": third_party.unwrapped(trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "loader": loader,
            "trainer": TrainerEntry(trainer, trainer.callback_handler.callbacks),
        }
        save = functools.partial(setattr, control, "should_save", True)
        self.run = trainer_run(args.output_dir, parts, trace=self._trace, save=save)
        remedy = "Put output_dir where all hosts see it, or pass save_on_each_node=True."
        claim = agreement.Claim("whether there is a checkpoint to resume from", bool(self.source), remedy)
        agreement.require(initialization.cluster(), _CALL, lambda: [claim])
        if self.source:
            path = Path(self.source, _FILE)
            self.run.resume_from(_CALL, self.source, path.read_bytes() if path.exists() else None, exact=self._exact)
        else:
            self.run.start(_CALL, 0)
        self._loader = loader

    def on_step_begin(self, *_: object, **__: object) -> None:
        assert self.run is not None
        self.run.begin_step()

    def on_step_end(self, *_: object, **__: object) -> None:
        assert self.run is not None
        self.run.end_step(may_save=not reader_of(self._loader).passes.at_end())
