"""Chooses what to save of Lightning's trainer and its listeners."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dist_repro.integrations import listeners
from dist_repro.integrations.lightning import private
from dist_repro.integrations.lightning.packages import package_of
from dist_repro.integrations.trainer_state import Part, Rule, TrainerEntry, by_label, exempt, is_setting, of_the_user

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

MODULE = "module"


def listeners_of(trainer: Trainer) -> dict[str, object]:
    """By label, the callbacks and then the module, which is the order in which most hooks are called."""
    return {**by_label(trainer.callbacks), MODULE: trainer.lightning_module}


def _of_trainer(name: str, value: object) -> bool:
    return is_setting(name, value) and name != "should_stop"


def _of_listener(listener: object) -> Rule:
    """Lightning saves the attributes of its own callbacks, and lends each one the module's `log` and `log_dict`."""
    follows = of_the_user(listener)
    return lambda name, value: name not in ("log", "log_dict") and follows(name, value)


def parts_of(trainer: Trainer) -> dict[str, Part]:
    owners = {**by_label(trainer.callbacks), ".datamodule": trainer.datamodule}
    return {label: Part(one, _of_listener(one)) for label, one in owners.items() if listeners.is_users(type(one))}


def exempt_machinery(trainer: Trainer) -> None:
    for module in trainer.lightning_module.modules():
        if isinstance(module, package_of(trainer).LightningModule):
            exempt(module, private.MODULE_MACHINERY)


def entry_of(trainer: Trainer) -> TrainerEntry:
    parts = {"": Part(trainer, _of_trainer), **parts_of(trainer)}
    machinery = [trainer.strategy, trainer.profiler, *trainer.loggers, *trainer.callbacks]
    return TrainerEntry(trainer, "lightning.Trainer", trainer.lightning_module, parts, machinery, ())
