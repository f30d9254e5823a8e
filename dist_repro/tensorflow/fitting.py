"""Keras's `model.fit`, with each batch as a step of a `Run`."""

from __future__ import annotations

import copy
from typing import Any, Callable, cast

from dist_repro.data.position import Ending, Pass
from dist_repro.data.resumable import reader_of
from dist_repro.errors import ReproError, check_integer
from dist_repro.process.steps import Outcome, Step
from dist_repro.rng.streams import isolate_rng
from dist_repro.run.run import Run, parts_of
from dist_repro.tensorflow import private, variables
from dist_repro.tensorflow.data.batches import ArrayReader, Batches
from dist_repro.tensorflow.callback_state import CallbackState
from dist_repro.tensorflow.state import ModelEntry

_DECIDED_BY_DATA = (
    "x",
    "y",
    "batch_size",
    "shuffle",
    "sample_weight",
    "validation_split",
    "initial_epoch",
    "steps_per_epoch",
)


def fit(
    run: Run,
    model: Any,
    data: Batches,
    *,
    epochs: int = 1,
    callbacks: Any = None,
    verbose: Any = "auto",
    **options: Any,
) -> Any:
    """`model.fit(data, ...)` up to epoch `epochs`, from wherever the run was resumed. Returns the `History`.

    The model, its optimizer and the data must be in the run's `state`. Metrics and callbacks are saved with the model.
    """
    epochs = check_integer("epochs", epochs, 0)
    entry = _check(run, model, data, options)
    keras = private.keras_of(model)
    verbose = 1 if verbose == "auto" else verbose
    call = _Fit(run, entry, data, epochs)

    class Driver(keras.callbacks.CallbackList):  # type: ignore[misc,name-defined]
        """Keras takes a ready list as it is, which lets us decide what each callback sees, and when."""

        def on_train_begin(self, logs: Any = None) -> None:
            super().on_train_begin(logs)
            call.begin_training()

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            call.begin_epoch(lambda: super(Driver, self).on_epoch_begin(epoch, logs))

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            super().on_train_batch_begin(call.begin_batch(), logs)

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            super().on_train_batch_end(data.position - 1, logs)
            run.log(**(logs or {}))
            call.end_batch()

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            call.end_epoch(lambda: super(Driver, self).on_epoch_end(epoch, logs))

    driver = Driver(
        callbacks,
        add_history=True,
        add_progbar=verbose != 0,
        model=model,
        verbose=verbose,
        epochs=epochs,
        steps=len(data),
    )
    private.dispatch_in_order(driver)
    history = next(callback for callback in driver.callbacks if isinstance(callback, keras.callbacks.History))
    if isinstance(options.get("validation_data"), Batches):
        options["validation_data"] = _per_worker(model, options["validation_data"].as_dataset(), options)
    if call.prepare(driver.callbacks, history):
        try:
            # One endless dataset in one call: a second call would begin and end training twice.
            with private.one_trace_for_all_batch_sizes(model):
                dataset = _per_worker(model, call.reader.endless())
                options.update(epochs=epochs, initial_epoch=data.epoch, steps_per_epoch=len(data), shuffle=False)
                model.fit(dataset, callbacks=driver, verbose=verbose, **options)
        finally:
            call.finish()
    return history


def _per_worker(model: Any, dataset: Any, validation_options: dict[str, Any] | None = None) -> Any:
    """Keep a strategy from sharding and rebatching what is already this worker's share."""
    strategy = model.distribute_strategy
    if strategy.num_replicas_in_sync == 1:
        return dataset
    if validation_options is not None:
        validation_options.setdefault("validation_steps", len(dataset))
    return strategy.distribute_datasets_from_function(lambda _: dataset)


def _check(run: Run, model: Any, data: Any, options: dict[str, Any]) -> ModelEntry:
    if not isinstance(data, Batches) or len(data) == 0:
        raise ReproError("fit() needs a dist_repro.tensorflow.Batches with at least one batch. Pass Batches((x, y)).")
    if refused := [name for name in _DECIDED_BY_DATA if name in options]:
        raise ReproError(f"fit() does not take {', '.join(refused)}: the Batches decide that. Leave it out.")
    if getattr(model, "optimizer", None) is None:
        raise ReproError("The model has no optimizer. Call model.compile(...) before making the Run.")
    entries = {id(entry.target): entry for entry in parts_of(run).registry.entries.values()}
    for name, part in (("model", model), ("model.optimizer", model.optimizer), ("data", data)):
        if id(part) not in entries:
            raise ReproError(
                f"{name} is not in the run's `state`, so a resume would lose it. Make the Run with "
                "dict(model=model, optimizer=model.optimizer, data=data)."
            )
    if private.steps_per_execution(model) != 1:
        raise ReproError("Each batch must be a step of its own. Compile the model with steps_per_execution=1.")
    strategy = model.distribute_strategy
    if strategy.num_replicas_in_sync > 1 and len(strategy.extended.worker_devices) > 1:
        raise ReproError("fit() takes one replica for each process. Start one worker for each GPU.")
    entry = entries[id(model)]
    assert isinstance(entry, ModelEntry)
    return entry


class _Fit:
    """One call of `fit`."""

    def __init__(self, run: Run, entry: ModelEntry, data: Batches, epochs: int) -> None:
        self._entry, self._model, self._data, self._epochs = entry, entry.target, data, epochs
        self.reader = cast(ArrayReader, reader_of(data))
        self._stepper = parts_of(run).stepper
        self._step: Step | None = None
        saved = entry.fit_state()
        self._saved = saved if saved and saved.get("resumed") else None
        self._pass: Pass | None = None
        self._stopped = False

    def prepare(self, callbacks: list[Any], history: Any) -> bool:
        """False if this call had finished before the checkpoint, and so has nothing to do."""
        saved = self._saved
        same_call = saved is not None and saved["epochs"] == self._epochs
        if self._data.epoch >= self._epochs or (saved and same_call and saved["stopped"]):
            if saved and same_call:
                CallbackState([history]).restore(saved["callbacks"])
                self._entry.fit_state = lambda: {**saved, "resumed": False}  # a later call starts afresh
            return False
        if self._data.position == len(self._data):
            raise ReproError(
                "The checkpoint was forced between an epoch's last batch and its end, where fit() cannot go on. "
                "Take an earlier one with run.resume(step=...)."
            )
        self._callbacks = CallbackState(callbacks)
        if saved and len(saved["metrics"]) != len(self._metric_variables()):
            with isolate_rng():  # Keras makes a model's metrics when it first sees a batch
                self._model.evaluate(_per_worker(self._model, self.reader.endless()), steps=1, verbose=0)
            self._model.make_test_function(force=True)  # validation must trace as it did in the unbroken run
        return True

    def _metric_variables(self) -> list[Any]:
        return [variable for metric in self._model.metrics for variable in metric.variables]

    def _capture(self) -> dict[str, Any]:
        return {
            "epochs": self._epochs,
            "in_epoch": self._pass is not None,
            "stopped": self._stopped,
            "metrics": variables.read(self._metric_variables()),
            "callbacks": self._callbacks.capture(),
        }

    def begin_training(self) -> None:
        self._callbacks.capture()  # notes what on_train_begin changed
        self._entry.fit_state = self._capture
        if self._saved:
            self._callbacks.restore(copy.deepcopy(self._saved["callbacks"]))

    def begin_epoch(self, notify: Callable[[], None]) -> None:
        self._pass, _ = self.reader.open()  # Keras fetches the batches itself
        saved, self._saved = self._saved, None
        if not (saved and saved["in_epoch"]):
            notify()
            return
        # Callbacks need this call to get ready, but what it does to training was done before the checkpoint.
        changeable = [*self._model.weights, *private.optimizer_variables(self._model.optimizer)]
        before = variables.read(changeable)
        with isolate_rng():
            notify()
        variables.write(changeable, before)
        variables.write(self._metric_variables(), saved["metrics"])
        self._callbacks.restore(saved["callbacks"])

    def begin_batch(self) -> int:
        assert self._pass is not None
        self.reader.position.take(self._pass, {})
        self._step = self._stepper.begin()
        return self._pass.taken - 1

    def end_batch(self) -> None:
        assert self._pass is not None
        self._stopped = bool(self._model.stop_training)
        last = self._stopped or self._pass.taken == self._pass.length
        self._stepper.end(Outcome.FINISHED, defer_save=last)
        # A resumed epoch is shorter than Keras thinks. This flag is the one way to end it early.
        self._model.stop_training = last

    def end_epoch(self, notify: Callable[[], None]) -> None:
        assert self._pass is not None
        self.reader.position.close(self._pass, Ending.EXHAUSTED)
        self._pass = None
        self._model.stop_training = self._stopped
        notify()
        self._stopped = bool(self._model.stop_training)

    def finish(self) -> None:
        if self._step is not None and self._step is self._stepper.step:
            self._stepper.end(Outcome.RAISED)
        if self._entry.fit_state == self._capture:  # or a preemption has put back the state that it saved
            final = self._capture()
            self._entry.fit_state = lambda: final
        if self._pass is not None:
            self.reader.position.close(self._pass, Ending.RAISED)
