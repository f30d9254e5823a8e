"""Chooses what to save of a Hugging Face trainer, its arguments and its callbacks."""

from __future__ import annotations

import torch
import transformers

from dist_repro import objects
from dist_repro.integrations import listeners
from dist_repro.integrations.trainer_state import (
    Part,
    TrainerEntry,
    by_label,
    exempt,
    is_plain,
    is_setting,
    of_the_user,
)
from dist_repro.integrations.transformers import private

#: The stock Trainer's public attributes of plain types that it changes, and sets again at a resume.
_STOCK = (
    "current_flos",
    "current_gradient_accumulation_steps",
    "is_in_train",
    "train_dataset",
    "eval_dataset",
    "model_preparation_time",
)


def _of_trainer(name: str, value: object) -> bool:
    return name in private.GATHERED or (is_plain(value) and not name.startswith("_") and name not in _STOCK)


def _of_arguments(name: str, value: object) -> bool:
    return is_setting(name, value) and name != "save_only_model"  # a save on a signal overrules that one


def _of_callback(name: str, value: object) -> bool:
    return not name.startswith("_") and (is_plain(value) or isinstance(value, torch.nn.Module))


def _may_steer_training(callback: object) -> bool:
    """Whether a callback may change training. The library's own do only if they have a state to export."""
    package = objects.package_of(type(callback).__module__)
    return package not in ("transformers", "dist_repro") or hasattr(callback, "state")


def callbacks_of(trainer: transformers.Trainer) -> dict[str, object]:
    return by_label(filter(_may_steer_training, trainer.callback_handler.callbacks))


def any_overrides(trainer: transformers.Trainer, hook: str) -> bool:
    return any(listeners.overrides(callback, hook) for callback in trainer.callback_handler.callbacks)


def parts_of(trainer: transformers.Trainer) -> dict[str, Part]:
    callbacks = {label: Part(one, of_the_user(one, _of_callback)) for label, one in callbacks_of(trainer).items()}
    return {"": Part(trainer, of_the_user(trainer, _of_trainer)), **callbacks}


def entry_of(trainer: transformers.Trainer) -> TrainerEntry:
    for module in trainer.model.modules():
        if not vars(module).keys().isdisjoint(private.MODULE_MACHINERY):
            exempt(module, private.MODULE_MACHINERY)
    parts = {**parts_of(trainer), ".args": Part(trainer.args, _of_arguments)}
    machinery = [trainer.state, trainer.control, trainer.accelerator, trainer.callback_handler]
    machinery += [trainer.optimizer, trainer.processing_class]
    return TrainerEntry(
        trainer, "transformers.Trainer", trainer.model, parts, machinery, private.generation_buffers(trainer)
    )
