"""Keras's `model.fit`, with each batch as a step of a `Run`."""

from __future__ import annotations

import copy
import gc
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Callable, Optional

import tensorflow as tf

from dist_repro.errors import ReproError, check_integer
from dist_repro.process.steps import Outcome, Step
from dist_repro.rng.streams import isolate_rng
from dist_repro.run.run import Run, core_of
from dist_repro.state.entries import Entry, LoaderEntry
from dist_repro.tensorflow import private, replicas, untracked, variables
from dist_repro.tensorflow.data.batches import Batches
from dist_repro.tensorflow.data.feed import UNKNOWN, Feed
from dist_repro.tensorflow.data.py_datasets import PyDatasetReader
from dist_repro.tensorflow.fit_state import CallbackState, FitState
from dist_repro.tensorflow.state import ModelEntry
from dist_repro.trace import fingerprints

#: Keras's count of an epoch's steps. We end each epoch ourselves.
_NO_LIMIT = 2**31 - 1
_DECIDED_BY_DATA = ("x", "y", "batch_size", "sample_weight", "validation_split", "initial_epoch")
_NO_BATCHES = "fit() got data with no batches. Check its size against the batch size."
_FORCED = (
    "The checkpoint was forced between an epoch's last batch and its end, as by run.save() in a batch callback. fit() "
    "cannot go on from there. Take an earlier one with run.resume(step=...)."
)
#: What Keras hands its callbacks: the loss and the metrics, by name.
_Logs = Optional[dict[str, object]]


def fit(
    run: Run,
    model: tf.keras.Model,
    data: Batches | tf.data.Dataset | tf.distribute.DistributedDataset | tf.keras.utils.Sequence,
    *,
    epochs: int = 1,
    steps_per_epoch: int | None = None,
    callbacks: Sequence[tf.keras.callbacks.Callback] | None = None,
    verbose: int | str = "auto",
    **options: Any,
) -> tf.keras.callbacks.History:
    """`model.fit(data, ...)` up to epoch `epochs`, from wherever the run was resumed. Returns the `History`.

    The data is a `Batches`, a `tf.data.Dataset` or a `PyDataset`. It must be in the run's `state`, as must the model
    and its optimizers. Metrics and callbacks are saved with the model.
    """
    epochs = check_integer("epochs", epochs, 0)
    steps = None if steps_per_epoch is None else check_integer("steps_per_epoch", steps_per_epoch, 1)
    feed = _feed_of(core_of(run).registry.entries, data, steps, options)
    if isinstance(feed, PyDatasetReader):
        feed.shuffles_batches = bool(options.get("shuffle", True))
    call = _Fit(run, model, feed, epochs, steps)
    keras, strategy = private.keras_of(model), model.distribute_strategy
    verbose = 1 if verbose == "auto" else verbose

    class Driver(keras.callbacks.CallbackList):  # type: ignore[misc,name-defined]
        """Keras takes a ready list as it is, which lets us decide what each callback sees, and when."""

        def on_train_begin(self, logs: _Logs = None) -> None:
            with call.continuing_logs(self.callbacks):
                super().on_train_begin(logs)
            call.begin_training()

        def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
            call.begin_epoch(lambda: super(Driver, self).on_epoch_begin(epoch, logs))

        def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
            super().on_train_batch_begin(call.begin_batch(), logs)
            if feeder.take_over():
                call.note_retrace()

        def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
            super().on_train_batch_end(call.batch - 1, logs)
            run.log(**(logs or {}))
            call.end_batch()

        def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
            call.end_epoch(lambda: super(Driver, self).on_epoch_end(epoch, logs))

    length = steps or feed.length()
    driver = Driver(
        callbacks,
        add_history=True,
        add_progbar=verbose != 0,
        model=model,
        verbose=verbose,
        epochs=epochs,
        steps=None if length == UNKNOWN else length,
    )
    _check_arguments(model, driver.callbacks, options)
    private.dispatch_in_order(driver)
    history = next(callback for callback in driver.callbacks if isinstance(callback, keras.callbacks.History))
    if isinstance(options.get("validation_data"), Batches):
        options["validation_data"] = held_out = options["validation_data"].as_dataset()
        if replicas.has_several_workers(strategy):  # it is this worker's share already
            options.setdefault("validation_steps", max(1, len(held_out) // replicas.local_count(strategy)))
            options["validation_data"] = replicas.as_they_are(strategy, held_out)
    prepare = _preparation(model, feed, options.pop("class_weight", None))
    # Keras only builds the model from this. One call serves all epochs: a second would begin and end training twice.
    example = replicas.as_they_are(strategy, feed.preview().repeat())
    feeder = private.Feeder(model, call.fetch, feed.spec(), prepare)
    if call.prepare(driver.callbacks, history, example):
        try:
            feeder.take_over()
            options.update(epochs=epochs, initial_epoch=call.epoch, steps_per_epoch=_NO_LIMIT, shuffle=False)
            model.fit(example, callbacks=driver, verbose=verbose, **options)
        finally:
            feeder.give_back()
            call.finish()
    return history


def _preparation(
    model: tf.keras.Model, feed: Feed, class_weight: Mapping[int, float] | None
) -> Callable[[object], object]:
    """Return what Keras would do to a batch on its way from the dataset."""
    strategy, weigh = model.distribute_strategy, private.class_weigher(model, class_weight) if class_weight else None
    if weigh and feed.distributed:
        raise ReproError("class_weight does not apply to a distributed dataset. Give its batches sample weights.")

    def prepare(batch: Any) -> object:
        return batch if feed.distributed else replicas.split(strategy, weigh(*batch) if weigh else batch)

    return prepare


class _Fit:
    """One call of `fit`. Without `steps`, an epoch is a pass over the data. With it, passes run on across epochs."""

    def __init__(self, run: Run, model: tf.keras.Model, feed: Feed, epochs: int, steps: int | None) -> None:
        self._core = core_of(run)
        self._entries = self._core.registry.entries
        self._entry = _entry_of(self._entries, model)
        self._model, self._feed, self._epochs, self._steps = model, feed, epochs, steps
        self._step: Step | None = None
        #: If a callback has had the step traced again, which layers were trainable then.
        self._trainable: list[bool] = []
        saved = self._entry.fit_state()
        self._saved = saved if saved and saved.get("resumed") else None
        #: The epoch, and how many of its batches have been begun.
        self.epoch, self.batch, _ = feed.passes.next_start()
        if steps:
            self.epoch, self.batch = (saved["epoch"], saved["batch"]) if saved else (0, 0)
        self._pass: Generator[object, None, None] | None = None
        self._in_epoch = self._stopped = False

    def prepare(
        self, callbacks: Sequence[tf.keras.callbacks.Callback], history: tf.keras.callbacks.History, example: object
    ) -> bool:
        """Get ready to train. False if this call had finished before the checkpoint, and so has nothing to do."""
        saved = self._saved
        same_call = saved is not None and saved["epochs"] == self._epochs
        if self.epoch >= self._epochs or (saved and same_call and saved["stopped"]):
            if saved and same_call:
                CallbackState([history]).restore(saved["callbacks"])
                self._entry.fit_state = lambda: {**saved, "resumed": False}  # a later call starts afresh
            return False
        if self.batch >= (self._steps or self._feed.length()):
            raise ReproError(_FORCED)
        self._callbacks = CallbackState(callbacks)
        self._trainable = saved.get("trainable", []) if saved and same_call else []
        if saved and len(saved["metrics"]) != len(self._metric_variables()):
            with isolate_rng():  # Keras makes a model's metrics when it first sees a batch
                self._model.evaluate(example, steps=1, verbose=0)
            self._model.make_test_function(force=True)  # validation must trace as it did in the unbroken run
        self._optimizers = _OptimizerCheck(self._entries, self._model)
        return True

    def _metric_variables(self) -> list[private.Variable]:
        return [variable for metric in self._model.metrics for variable in metric.variables]

    def note_retrace(self) -> None:
        self._trainable = [bool(layer.trainable) for layer in private.layers_in(self._model)]

    @contextmanager
    def continuing_logs(self, callbacks: Sequence[tf.keras.callbacks.Callback]) -> Iterator[None]:
        """Keep a resume from emptying the files of `CSVLogger`s. The rows of epochs that it repeats are dropped."""
        logger = private.keras_of(self._model).callbacks.CSVLogger
        is_resumed = self._saved is not None and self._saved["epochs"] == self._epochs
        loggers = [one for one in callbacks if is_resumed and isinstance(one, logger) and not one.append]
        for one in loggers:
            one.append = True
            if tf.io.gfile.exists(one.filename):
                _drop_rows_from(one.filename, one.sep, self.epoch)
        try:
            yield
        finally:
            for one in loggers:
                one.append = False

    def _capture(self) -> FitState:
        state: FitState = {
            "epochs": self._epochs,
            "epoch": self.epoch,
            "batch": self.batch,
            "in_epoch": self._in_epoch,
            "stopped": self._stopped,
            "metrics": variables.read(self._metric_variables()),
            "metric replicas": variables.read_replicas(self._metric_variables()),
            "callbacks": self._callbacks.capture(),
        }
        if self._trainable:
            state["trainable"] = self._trainable
        return state

    def begin_training(self) -> None:
        # No sooner, since Keras 2 begins by going back to the layers as they were compiled.
        for layer, trainable in zip(private.layers_in(self._model), self._trainable):
            layer.trainable = trainable
        self._callbacks.capture()  # notes what on_train_begin changed
        self._entry.fit_state = self._capture
        if self._saved:
            self._callbacks.restore(copy.deepcopy(self._saved["callbacks"]))

    def begin_epoch(self, notify: Callable[[], None]) -> None:
        self._in_epoch = True
        saved, self._saved = self._saved, None
        if not (saved and saved["in_epoch"]):
            notify()
            return
        # Callbacks need this call to get ready, but what it does to training was done before the checkpoint.
        optimizers = [entry.target for entry in self._entries.values() if private.is_optimizer(entry.target)]
        changeable = [*self._model.weights, *(v for one in optimizers for v in private.optimizer_variables(one))]
        before, replicas_before = variables.read(changeable), variables.read_replicas(changeable)
        with isolate_rng():
            notify()
        variables.write(changeable, before)
        variables.write_replicas(changeable, replicas_before)
        variables.write(self._metric_variables(), saved["metrics"])
        variables.write_replicas(self._metric_variables(), saved["metric replicas"])
        self._callbacks.restore(saved["callbacks"])

    def begin_batch(self) -> int:
        if self._pass is not None and self._feed.passes.at_end():
            self._end_pass()
        self._step = self._core.begin_step()
        self.batch += 1
        return self.batch - 1

    def fetch(self) -> object:
        for _ in range(2 if self._steps else 1):  # a pass may have been saved at its very end
            self._pass = self._pass or self._feed.read()
            for batch in self._pass:
                return self._feed.as_tensors(batch)
            self._pass = None
        raise ReproError(_FORCED if self.batch > 1 and not self._steps else _NO_BATCHES)

    def end_batch(self) -> None:
        self._optimizers.after_step()
        self._stopped = bool(self._model.stop_training)
        last = self._stopped or (self.batch == self._steps if self._steps else self._feed.passes.at_end())
        self._core.end_step(Outcome.FINISHED, defer_save=last)
        self._model.stop_training = last  # the one way to end an epoch early

    def _end_pass(self) -> None:
        batches, self._pass = self._pass, None
        assert batches is not None
        if self._feed.passes.at_end():
            next(batches, None)
        self._feed.passes.loop_ran_out()
        batches.close()

    def end_epoch(self, notify: Callable[[], None]) -> None:
        if not self._steps or self._feed.passes.at_end():
            self._end_pass()
        self.epoch, self.batch, self._in_epoch = self.epoch + 1, 0, False
        self._model.stop_training = self._stopped
        notify()
        self._stopped = bool(self._model.stop_training)

    def finish(self) -> None:
        if self._step is not None and self._step is self._core.progress.step:
            self._core.end_step(Outcome.RAISED)
            self.batch -= 1
        if self._entry.fit_state == self._capture:  # or a preemption has put back the state that it saved
            final = self._capture()
            self._entry.fit_state = lambda: final
        if self._pass is not None:
            self._feed.passes.interrupt()  # the data stays where it is
            self._pass.close()


def _drop_rows_from(path: str, separator: str, epoch: int) -> None:
    with tf.io.gfile.GFile(path, "rb") as file:
        rows = file.read().splitlines(keepends=True)
    firsts = (row.partition(separator.encode())[0] for row in rows)
    count = next((index for index, first in enumerate(firsts) if first.isdigit() and int(first) >= epoch), len(rows))
    if count < len(rows):
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(b"".join(rows[:count]))


# What `fit` refuses, because it could not resume it


def _missing(name: str, example: str) -> ReproError:
    return ReproError(
        f"{name} is not in the run's `state`, so a resume would lose it. Add it: Run(path, dict(..., {example}))."
    )


def _feed_of(entries: Mapping[str, Entry], data: object, steps: int | None, options: Mapping[str, object]) -> Feed:
    entry = next((entry for entry in entries.values() if entry.given is data), None)
    if not (isinstance(entry, LoaderEntry) and isinstance(feed := entry.reader, Feed)):
        raise _wrong_data(data)
    if feed.length() == 0:
        raise ReproError(_NO_BATCHES)
    if feed.endless and steps is None:
        raise ReproError("The data repeats for ever, so fit() cannot see an epoch end. Pass steps_per_epoch.")
    if isinstance(data, Batches) and "shuffle" in options:
        raise ReproError("fit() does not take shuffle: the Batches decide that. Leave it out.")
    return feed


def _wrong_data(data: object) -> ReproError:
    is_dataset = hasattr(data, "element_spec") and not hasattr(data, "__next__")
    if is_dataset or private.is_py_dataset(data) or isinstance(data, Batches):
        return _missing("data", "data=data")
    return ReproError(
        "fit() needs a dist_repro.tensorflow.Batches, a tf.data.Dataset or a PyDataset that is in the run's `state`, "
        f"and got a {type(data).__name__}. Wrap arrays as Batches((x, y)), and pass a dataset in place of its iterator."
    )


def _entry_of(entries: Mapping[str, Entry], model: tf.keras.Model) -> ModelEntry:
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


def _check_arguments(model: tf.keras.Model, callbacks: Sequence[object], options: Mapping[str, object]) -> None:
    if refused := [name for name in _DECIDED_BY_DATA if name in options]:
        raise ReproError(f"fit() does not take {', '.join(refused)}: the data decides that. Leave it out.")
    if any(isinstance(callback, private.keras_of(model).callbacks.BackupAndRestore) for callback in callbacks):
        raise ReproError(
            "BackupAndRestore would load its own weights over those of run.resume(), without the generators or the "
            "position in the data. Remove that callback: Run(..., save_every=...) does its job."
        )


class _OptimizerCheck:
    """Raises if the first step uses an optimizer that is not in `state`. Make it before that step."""

    def __init__(self, entries: Mapping[str, Entry], model: tf.keras.Model) -> None:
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
