"""What `fit` refuses, because it could not resume it."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

from dist_repro.errors import ReproError
from dist_repro.state.entries import Entry, LoaderEntry
from dist_repro.tensorflow import private, untracked
from dist_repro.tensorflow.data.batches import Batches
from dist_repro.tensorflow.data.feed import Feed
from dist_repro.tensorflow.state import ModelEntry
from dist_repro.trace import fingerprints

NO_BATCHES = "fit() got data with no batches. Check its size against the batch size."
_DECIDED_BY_DATA = ("x", "y", "batch_size", "sample_weight", "validation_split", "initial_epoch")


def _missing(name: str, example: str) -> ReproError:
    return ReproError(
        f"{name} is not in the run's `state`, so a resume would lose it. Add it: Run(path, dict(..., {example}))."
    )


def feed_of(entries: Mapping[str, Entry], data: Any) -> Feed:
    entry = next((entry for entry in entries.values() if entry.given is data), None)
    if isinstance(entry, LoaderEntry) and isinstance(entry.reader, Feed):
        if entry.reader.length() == 0:
            raise ReproError(NO_BATCHES)
        return entry.reader
    is_dataset = hasattr(data, "element_spec") and not hasattr(data, "__next__")
    if is_dataset or private.is_py_dataset(data) or isinstance(data, Batches):
        raise _missing("data", "data=data")
    raise ReproError(
        "fit() needs a dist_repro.tensorflow.Batches, a tf.data.Dataset or a PyDataset that is in the run's `state`, "
        f"and got a {type(data).__name__}. Wrap arrays as Batches((x, y)), and pass a dataset in place of its iterator."
    )


def entry_of(entries: Mapping[str, Entry], model: Any) -> ModelEntry:
    if getattr(model, "optimizer", None) is None:
        raise ReproError("The model has no optimizer. Call model.compile(...) before making the Run.")
    known = {id(entry.target): entry for entry in entries.values()}
    if not isinstance(entry := known.get(id(model)), ModelEntry):
        raise _missing("model", "model=model")
    # A model with a train_step of its own, such as a GAN, may never use the optimizer that `compile` gave it.
    stock_step = type(model).train_step is private.keras_of(model).Model.train_step
    for name, value in vars(model).items():
        unused = value is model.optimizer and not stock_step
        if private.is_optimizer(value) and id(value) not in known and not unused:
            raise _missing(f"model.{name}", f"{name}=model.{name}")
    if private.steps_per_execution(model) != 1:
        raise ReproError("Each batch must be a step of its own. Compile the model with steps_per_execution=1.")
    return entry


def check_arguments(model: Any, callbacks: Any, options: Mapping[str, Any]) -> None:
    if refused := [name for name in _DECIDED_BY_DATA if name in options]:
        raise ReproError(f"fit() does not take {', '.join(refused)}: the data decides that. Leave it out.")
    if any(isinstance(callback, private.keras_of(model).callbacks.BackupAndRestore) for callback in callbacks):
        raise ReproError(
            "BackupAndRestore would load its own weights over those of run.resume(), without the generators or the "
            "position in the data. Remove that callback: Run(..., save_every=...) does its job."
        )


class OptimizerCheck:
    """Raises if the first step uses an optimizer that is not in `state`. Make it before that step."""

    def __init__(self, entries: Mapping[str, Entry], model: Any) -> None:
        self._model = model
        found = untracked.find(gc.get_objects(), [entry.target for entry in entries.values()])
        self._others = [(optimizer, read, fingerprints.of(read()).result()) for optimizer, read in found]

    def after_step(self) -> None:
        others, self._others = self._others, []
        for optimizer, read, before in others:
            if fingerprints.of(read()).result() != before:
                if optimizer is self._model.optimizer:
                    raise _missing("model.optimizer", "optimizer=model.optimizer")
                raise _missing(f"A {type(optimizer).__name__} optimizer that train_step uses", "second=optimizer")
