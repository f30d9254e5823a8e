"""Every private name of the Hugging Face Trainer, Accelerate and TRL that we rely on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Callable, TypedDict

import torch
import transformers

from dist_repro.integrations.private import need
from dist_repro.integrations.shadows import shadowed, wrapped

Wrapper = Callable[..., Any]


class RngStateHooks:
    """Turns the Trainer's private hooks for its RNG files into one of ours. It comes before the Trainer as a base."""

    def _save_repro_state(self, output_dir: str) -> None:
        raise NotImplementedError

    def _save_rng_state(self, output_dir: str) -> None:
        self._save_repro_state(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """All generators were restored as training began."""


#: Those that we override. If the Trainer no longer called them, its checkpoints would silently lack our part.
RNG_STATE_HOOKS = ("_save_rng_state", "_load_rng_state")
#: What builds the training loader.
LOADER_HOOKS = ("get_train_dataloader", "_get_dataloader")
#: The attributes in which TRL's trainers collect what they have gathered from all ranks, until they log it.
GATHERED = ("_metrics", "_total_train_tokens")
#: What transformers makes anew in a model whenever it turns gradient checkpointing on, as TRL does in some steps.
MODULE_MACHINERY = ("_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks")


def not_skipping_batches() -> AbstractContextManager[None]:
    """Keep the Trainer from skipping batches at a resume, since our loader is in place already.

    Before 5.26 the Trainer has no method to override for this. It calls Accelerate's function, which rebuilds the
    loader.
    """
    if hasattr(transformers.Trainer, "get_resumed_dataloader"):
        return nullcontext()
    return wrapped(transformers.trainer, skip_first_batches=lambda stock, loader, *_, **__: loader)


def generation_buffers(trainer: transformers.Trainer) -> list[str]:
    """The attributes in which TRL's online trainers keep completions that later steps go on using."""
    return ["_step", "_buffered_inputs"] if {"_step", "_buffered_inputs"} <= vars(trainer).keys() else []


def without_unused_columns(trainer: transformers.Trainer, dataset: object) -> Any:
    return need(trainer, "_remove_unused_columns")(dataset, description="Training")


def collator_without_unused_columns(trainer: transformers.Trainer) -> Any:
    return need(trainer, "_get_collator_with_removed_columns")(trainer.data_collator, description="Training")


def train_sampler(trainer: transformers.Trainer, dataset: object) -> Any:
    return need(trainer, "_get_train_sampler")(dataset)


def train_batch_size(trainer: transformers.Trainer) -> int:
    return int(need(trainer, "_train_batch_size"))


# The loop


def wrap_loop(
    trainer: transformers.Trainer, *, state_loaded: Wrapper, gap: Wrapper, evaluate: Wrapper, save: Wrapper
) -> AbstractContextManager[None]:
    """`state_loaded` comes before the Trainer works out where it is, and `gap` is what follows a step or an epoch."""
    return wrapped(
        trainer,
        _load_callback_state=state_loaded,
        _maybe_log_save_evaluate=gap,
        _evaluate=evaluate,
        _save_checkpoint=save,
    )


def run_gap(trainer: transformers.Trainer, *arguments: object, learning_rate: object) -> None:
    trainer._maybe_log_save_evaluate(*arguments, learning_rate=learning_rate)


def save_checkpoint(trainer: transformers.Trainer, trial: object) -> None:
    trainer._save_checkpoint(trainer.model_wrapped, trial)


class Sums(TypedDict):
    """What the logged losses are worked out from, besides the running loss."""

    total: float
    last_logged: int
    first_step: int


def sums(trainer: transformers.Trainer) -> Sums:
    total, last_logged = need(trainer, "_total_loss_scalar"), need(trainer, "_globalstep_last_logged")
    return Sums(total=total, last_logged=last_logged, first_step=getattr(trainer, "_initial_global_step", 0))


def set_sums(trainer: transformers.Trainer, saved: Sums) -> None:
    trainer._total_loss_scalar, trainer._globalstep_last_logged = saved["total"], saved["last_logged"]
    trainer._initial_global_step = saved["first_step"]


def running_loss(trainer: transformers.Trainer) -> torch.Tensor | None:
    """None before version 5, where it is a variable of the loop."""
    return getattr(trainer, "_tr_loss", None)


# Virtual ranks


def not_averaging_the_loss(trainer: transformers.Trainer) -> AbstractContextManager[None]:
    """For a running loss that is equal on all processes. The mean of three equal numbers need not be that number."""
    if hasattr(trainer, "_nested_gather"):
        return wrapped(trainer, _nested_gather=lambda stock, loss, *_: loss)
    return wrapped(transformers.trainer, nested_gather=lambda stock, loss, *_: loss)


def wrap_optimizer_save(trainer: transformers.Trainer, wrapper: Wrapper) -> AbstractContextManager[None]:
    return wrapped(trainer, _save_optimizer_and_scheduler=wrapper)


def before_loading(model: torch.nn.Module, hook: Callable[..., None]) -> Any:
    return model._register_load_state_dict_pre_hook(hook)


@contextmanager
def as_active_loader(trainer: transformers.Trainer, loader: object) -> Iterator[None]:
    """Have Accelerate read `end_of_dataloader` and `remainder` from this object."""
    state = trainer.accelerator.gradient_state
    need(state, "_add_dataloader")(loader)
    try:
        with shadowed(trainer, gather_function=trainer.accelerator.gather_for_metrics):
            yield
    finally:
        state._remove_dataloader(loader)
