"""`ReproTrainer`, and `reproducible`, which mixes it into any other trainer."""

from __future__ import annotations

import functools
import inspect
import json
import re
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Callable, TypeVar, cast

import torch
import transformers

from dist_repro.errors import ReproError, warn
from dist_repro.frameworks import is_instance
from dist_repro.integrations.private import need, require_version
from dist_repro.integrations.transformers import loaders, private
from dist_repro.integrations.transformers.loop import Call, Loop
from dist_repro.integrations.transformers.virtual import VirtualTrainer
from dist_repro.process import overrides
from dist_repro.run import differences
from dist_repro.startup import initialization, unseeded
from dist_repro.storage import paths
from dist_repro.storage.local import LocalFolder
from dist_repro.torch.state import third_party

T = TypeVar("T")

_INEXACT = {
    "auto_find_batch_size": "picks the batch size by free memory",
    "ignore_data_skip": "starts a resumed epoch again",
    "deepspeed": "hides its state and its order of sums",
    "fsdp": "cannot be resumed exactly (shard the model with fully_shard instead, and pass virtual_ranks=)",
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
        virtual_ranks: Train as on this many ranks, with any number of processes up to that.
    """

    def __init__(
        self,
        *arguments: object,
        trace: bool | range = True,
        exact: bool = True,
        virtual_ranks: int | None = None,
        **options: object,
    ) -> None:
        require_version("transformers", transformers.__version__, (4, 57), newest_major=5)
        for name in private.RNG_STATE_HOOKS:
            need(transformers.Trainer, name)
        if hidden := _hidden_overrider(type(self), (*private.RNG_STATE_HOOKS, "get_resumed_dataloader")):
            raise ReproError(
                "{} overrides {}(), which dist_repro replaces, since it restores the generators and the loader itself. "
                "Remove that override.".format(*hidden)
            )
        given = [*arguments, *options.values()]
        unseeded.refuse([argument for argument in given if isinstance(argument, torch.nn.Module)])
        for argument in given:
            if isinstance(argument, transformers.TrainingArguments):
                _prepare(argument)
                if unseeded.is_unseeded():  # a subclass may build layers before the Trainer sets the seed
                    transformers.set_seed(argument.seed)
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
        for callback in list(self.callback_handler.callbacks):
            # It would save inside a step. We save on SIGTERM in its place.
            if is_instance(callback, "transformers.trainer_jit_checkpoint", "JITCheckpointCallback"):
                callback.on_train_end(self.args, self.state, self.control)
                self.remove_callback(callback)
        self._repro_virtual = None if virtual_ranks is None else VirtualTrainer(self, virtual_ranks)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: object, **options: object
    ) -> transformers.trainer_utils.TrainOutput:
        if resume_from_checkpoint is True or overrides.current() is not None:
            resume_from_checkpoint = _newest_whole(Path(self.args.output_dir))
        steps, virtual = self._repro_steps, self._repro_virtual
        named = {**dict(zip(("trial", "ignore_keys_for_eval"), args)), **options}
        exact = differences.is_exact(steps.exact)
        call = Call(resume_from_checkpoint, named.get("trial"), named.get("ignore_keys_for_eval"), steps.trace, exact)
        steps.loop = Loop(self, call, virtual)
        try:
            with virtual.training() if virtual else nullcontext(), steps.loop.attached():
                return super().train(resume_from_checkpoint, *args, **options)
        finally:
            steps.loop = None

    def get_train_dataloader(self) -> Any:
        if _hidden_overrider(type(self), private.LOADER_HOOKS):
            return super().get_train_dataloader()
        return loaders.build(self)

    def get_resumed_dataloader(self, dataloader: T, *_: object, **__: object) -> T:
        """Skip no batch, since our loader is restored to its position."""
        return dataloader

    def _save_repro_state(self, output_dir: str) -> None:
        if self._repro_steps.loop is not None:
            self._repro_steps.loop.export(Path(output_dir))


def _with_our_options(init: Callable[..., None]) -> inspect.Signature:
    signature = inspect.signature(init)
    ours = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in {"trace": True, "exact": True, "virtual_ranks": None}.items()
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
        self.trace, self.exact = trace, exact
        self.loop: Loop | None = None

    def on_step_begin(self, *_: object, **__: object) -> None:
        assert self.loop and self.loop.run
        self.loop.run.begin_step()

    def on_step_end(self, *_: object, **__: object) -> None:
        assert self.loop and self.loop.run
        self.loop.run.end_step()
