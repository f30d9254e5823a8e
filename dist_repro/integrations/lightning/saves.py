"""Has Lightning write the checkpoints that we ask for, where a resumed script looks for them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_repro.integrations.lightning import private
from dist_repro.integrations.lightning.packages import package_of
from dist_repro.process import overrides
from dist_repro.storage import paths

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

#: Where our part lies in a checkpoint.
KEY = "dist_repro"
_OF_VERIFY = "newest.ckpt"


def home(trainer: Trainer) -> str:
    if overrides.current() is not None:
        return str(paths.to_write(trainer.default_root_dir).location)
    return str(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.log_dir or trainer.default_root_dir)


def savers(trainer: Trainer) -> list[Any]:
    return [one for one in trainer.callbacks if isinstance(one, package_of(trainer).callbacks.ModelCheckpoint)]


def save(trainer: Trainer) -> str:
    """Collective: write a checkpoint that does not count as the best so far, and return its path."""
    # One that keeps the newest checkpoints comes first, and then one that keeps last.ckpt.
    found = sorted(savers(trainer), key=lambda one: (one.save_weights_only, one.monitor is not None))
    if overrides.current() is not None or private.requeues(trainer) or not found:
        path = f"{home(trainer)}/{_OF_VERIFY}" if overrides.current() else private.next_hpc_path(trainer)
        trainer.save_checkpoint(path)
        if overrides.current() or not found:
            return path
    saver = next((one for one in found if one.save_last), found[0])
    if found[0].monitor is None and not found[0].save_weights_only and found[0].save_last is not True:
        private.save_as_usual(trainer, found[0])
    if trainer.is_global_zero and os.path.islink(saver.last_model_path):
        os.remove(saver.last_model_path)  # or the save would overwrite the checkpoint that it links to
    private.save_as_last(trainer, saver)
    return str(saver.last_model_path)


def keep_best_models(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Lightning forgets the best models if their folder changes, as its default folder does in each launch.

    On a local disk it deletes no file outside the new folder.
    """
    for saver in savers(trainer):
        saved = checkpoint.get("callbacks", {}).get(saver.state_key, {})
        folders = saved.get("dirpath"), saver.dirpath
        if saved and saver.monitor and folders[0] != folders[1] and "://" not in str(folders):
            saved.update(dirpath=saver.dirpath, last_model_path="")


def redirect_to_scratch(trainer: Trainer) -> None:
    """Under `dist-repro verify`, all that Lightning writes and resumes from is in the scratch directory."""
    folder = Path(home(trainer))
    for number, callback in enumerate(trainer.checkpoint_callbacks):
        callback.dirpath = str(folder / f"lightning-{number}")
    trainer.loggers = [package_of(trainer).loggers.logger.DummyLogger()] if trainer.loggers else []
    write, newest = trainer.strategy.save_checkpoint, folder / _OF_VERIFY

    def save_twice(checkpoint: dict[str, Any], path: str | Path, **options: object) -> None:
        if folder in Path(path).parents:
            write(dict(checkpoint), path, **options)
        if KEY in checkpoint and Path(path) != newest:
            write(checkpoint, newest, **options)

    trainer.strategy.save_checkpoint = save_twice
    private.choose_checkpoint(trainer, lambda: newest if newest.exists() else None)
