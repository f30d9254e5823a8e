"""Keras's `model.fit`, with each batch as a step of a `Run`. This file reads its arguments."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, Callable

import tensorflow as tf

from dist_repro.errors import ReproError, check_integer
from dist_repro.run.core import RunCore
from dist_repro.run.run import Run, core_of
from dist_repro.tensorflow import private_keras, replicas
from dist_repro.tensorflow.data import inputs, pipelines
from dist_repro.tensorflow.data.batches import Batches
from dist_repro.tensorflow.data.feed import NO_BATCHES, Feed
from dist_repro.tensorflow.data.py_datasets import PyDatasetReader
from dist_repro.tensorflow.data.python_generators import GeneratorReader
from dist_repro.tensorflow.fit_call import FitCall
from dist_repro.tensorflow.fit_loop import FitLoop, Plan
from dist_repro.tensorflow.state import ModelEntry


def fit(
    run: Run,
    model: tf.keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Sequence[tf.keras.callbacks.Callback] | None = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str | None = None,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int | None = None,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Container[int] = 1,
    **options: Any,
) -> tf.keras.callbacks.History:
    """`model.fit(x, ...)`, from wherever the run was resumed. A call that had finished returns its `History` at once.

    The model must be in the run's `state`. Its optimizer, metrics, callbacks and data are saved in any case. Data that
    is in `state` counts its epochs across calls, so there `initial_epoch` is by default where the last call ended.
    """
    core, x = core_of(run), options.pop("data", x)
    entry = _entry_of(core, model)
    given = inputs.Inputs(core)
    arguments = [x, y, sample_weight, validation_data]
    arguments += [
        part for one in arguments if isinstance(one, (tuple, list, dict)) and len(one) < 64 for part in _parts(one)
    ]
    if x is None:
        raise ReproError("fit() got no data. Call it as fit(run, model, x, y).")
    if inputs.is_arrays(x):
        if sample_weight is not None and (y is None or class_weight):
            raise ReproError("sample_weight needs y, and does not go with class_weight. Multiply the two into one.")
        arrays = inputs.as_arrays(model, x, y, sample_weight)
        if validation_split and validation_data is None:
            arrays, validation_data = inputs.split_off(arrays, validation_split)
        x = inputs.batches_of(model, core, arrays, batch_size, shuffle is None or shuffle)
    elif y is not None or sample_weight is not None or (validation_split and validation_data is None):
        raise ReproError(
            f"y, sample_weight and validation_split go only with arrays, and x is a {type(x).__name__}. Have its "
            "batches hold the first two, and pass validation_data."
        )
    elif isinstance(x, Batches) and shuffle is not None:
        raise ReproError("fit() does not take shuffle: the Batches decide that. Leave it out.")

    epochs = check_integer("epochs", epochs, 0)
    steps = None if steps_per_epoch is None else check_integer("steps_per_epoch", steps_per_epoch, 1)
    feed = given.feed("data", x)
    _set_up(feed, steps, epochs - (initial_epoch or 0), shuffle=shuffle is None or bool(shuffle))
    if initial_epoch is not None or not given.is_in_state(x):
        initial_epoch = check_integer("initial_epoch", initial_epoch or 0, 0)

    strategy, validate = model.distribute_strategy, None
    if isinstance(validation_data, Batches):
        validation_data = validation_data.as_dataset()
        if replicas.has_several_workers(strategy):  # it is this worker's share already
            validation_steps = validation_steps or max(1, len(validation_data) // replicas.local_count(strategy))
            validation_data = replicas.as_they_are(strategy, validation_data)
    elif validation_data is not None and _changes_as_it_is_read(validation_data):
        held_out, validation_data = given.feed("validation_data", validation_data), None
        validate = inputs.Validation(model, held_out, validation_steps, _preparation(model, held_out, None))
    options.update(validation_data=validation_data, validation_steps=validation_steps, validation_freq=validation_freq)
    options.update(
        validation_batch_size=validation_batch_size or batch_size, verbose=1 if verbose == "auto" else verbose
    )

    plan = Plan(feed, _preparation(model, feed, class_weight), epochs, steps, validate, options)
    loop = FitLoop(core, entry, plan, _checked(model, callbacks))
    return FitCall(loop, given, arguments).run(initial_epoch)


def _parts(container: Any) -> list[object]:
    return list(container.values() if isinstance(container, dict) else container)


def _changes_as_it_is_read(data: object) -> bool:
    return pipelines.draws(data) if isinstance(data, pipelines.DATASETS) else not inputs.is_arrays(data)


def _set_up(feed: Feed, steps: int | None, epochs: int, *, shuffle: bool) -> None:
    if feed.length() == 0:
        raise ReproError(NO_BATCHES)
    if steps is None and feed.endless:
        raise ReproError("The data repeats for ever, so fit() cannot see an epoch end. Pass steps_per_epoch.")
    if isinstance(feed, PyDatasetReader):
        feed.shuffles_batches = shuffle
    if isinstance(feed, GeneratorReader):
        feed.reads_ahead = steps is None
        if steps is None and epochs > 1:
            raise ReproError("A generator can be read only once. Make it go on for ever, and pass steps_per_epoch.")


def _preparation(
    model: tf.keras.Model, feed: Feed, class_weight: Mapping[int, float] | None
) -> Callable[[object], object]:
    """Return what Keras would do to a batch on its way from the dataset."""
    strategy, weigh = (
        model.distribute_strategy,
        private_keras.class_weigher(model, class_weight) if class_weight else None,
    )
    if weigh and feed.distributed:
        raise ReproError("class_weight does not apply to a distributed dataset. Give its batches sample weights.")

    def prepare(batch: Any) -> object:
        return batch if feed.distributed else replicas.split(strategy, weigh(*batch) if weigh else batch)

    return prepare


def _entry_of(core: RunCore, model: tf.keras.Model) -> ModelEntry:
    if getattr(model, "optimizer", None) is None:
        raise ReproError("The model has no optimizer. Call model.compile(...) before fit().")
    entry = next((entry for entry in core.registry.entries.values() if entry.target is model), None)
    if not isinstance(entry, ModelEntry):
        raise ReproError(
            "The model is not in the run's `state`, so a resume would lose it. Add it: Run(path, dict(model=model))."
        )
    if private_keras.steps_per_execution(model) != 1:
        raise ReproError("Each batch must be a step of its own. Compile the model with steps_per_execution=1.")
    return entry


def _checked(model: tf.keras.Model, callbacks: Any) -> list[tf.keras.callbacks.Callback]:
    keras = private_keras.keras_of(model)
    given = callbacks.callbacks if isinstance(callbacks, keras.callbacks.CallbackList) else callbacks
    found = tf.nest.flatten(given or [])
    if any(isinstance(callback, keras.callbacks.BackupAndRestore) for callback in found):
        raise ReproError(
            "BackupAndRestore would load its own weights over those of run.resume(), without the generators or the "
            "position in the data. Remove that callback: Run(..., save_every=...) does its job."
        )
    return list(found)
