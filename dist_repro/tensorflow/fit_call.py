"""One call of `fit`: it begins afresh, goes on from a checkpoint, or is passed over because it had finished."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from dist_repro.checkpoint.encoding import can_store
from dist_repro.errors import ReproError
from dist_repro.rng.portable import get_rng_state, set_rng_state
from dist_repro.rng.streams import isolate_rng
from dist_repro.run.calls import Call
from dist_repro.state.undoing import Undo
from dist_repro.tensorflow import csv_logs, fit_state, private, private_keras, variables
from dist_repro.tensorflow.data.inputs import Inputs
from dist_repro.tensorflow.fit_loop import FORCED, FitLoop
from dist_repro.tensorflow.fit_state import FitState
from dist_repro.tensorflow.fit_traces import TEST, TRAIN


class FitCall:
    def __init__(self, loop: FitLoop, inputs: Inputs, arguments: Sequence[object]) -> None:
        """`arguments` has the objects that hold the data."""
        self._loop, self._inputs, self._arguments = loop, inputs, arguments
        self._core, self._model, self._calls = loop.core, loop.model, loop.core.guide.calls
        self._trainable = private_keras.trainable_flags(self._model)
        #: What a checkpoint of release 0.2.0 has of the call, and what puts its state and generators back.
        self._released: tuple[Any, Undo, dict[str, Any]] | None = None

    def run(self, initial_epoch: int | None) -> tf.keras.callbacks.History:
        loop, calls = self._loop, self._calls
        self._core.require_start("fit()")
        epochs, notes = loop.plan.epochs, loop.entry.released_fit
        if notes and not loop.plan.steps:
            notes = {**notes, "epoch": loop.plan.feed.passes.next_start().epoch}
        if notes and notes["epochs"] != epochs <= notes["epoch"]:
            return loop.history  # that release kept nothing of its earlier calls
        call, is_saved = calls.open(epochs)
        if notes:
            self._adopt(call, notes)
        if not (is_saved or notes):
            self._start_afresh(initial_epoch)
        elif call.saved["ended"] or (call.listeners and self._is_over(call.progress)):
            self._pass_over(call)
            return loop.history
        else:
            self._take_up(call.progress)
        self._train(call)
        return loop.history

    def _adopt(self, call: Call, notes: dict[str, Any]) -> None:
        """Go on from what release 0.2.0 has saved."""
        loop, core = self._loop, self._core
        loop.entry.released_fit, call.progress = None, fit_state.from_notes(notes)
        call.progress["stopped"] &= notes["epochs"] == loop.plan.epochs
        call.saved["ended"] = self._is_over(call.progress)
        self._released = notes, Undo(core.cluster, core.registry, None), get_rng_state()

    def _is_over(self, saved: FitState) -> bool:
        """Whether a call that had ended stays so, although its number of epochs has been changed."""
        return saved["stopped"] or saved["epoch"] >= self._loop.plan.epochs

    def _train(self, call: Call) -> None:
        self._loop.plan.feed.spec()  # a generator's first batches are drawn before training changes anything
        self._core.differences.add(self._inputs.catch_up())
        self._core.differences.meet("fit()")
        self._calls.begin(call, self._loop.callbacks, self._arguments, self._capture)
        self._inputs.join_run()
        self._loop.entry.may_have_thawed = True
        finished = False
        try:
            self._loop.run()
            finished = True
        finally:
            self._loop.resume = None
            self._inputs.leave_run()
            self._calls.end(finished=finished)

    def _metrics(self) -> list[private.Variable]:
        return [variable for metric in self._model.metrics for variable in metric.variables]

    def _capture(self) -> tuple[FitState, list[str]]:
        loop = self._loop
        state = FitState(
            epoch=loop.epoch,
            batch=loop.batch,
            in_epoch=loop.in_epoch,
            stopped=loop.stopped or (not loop.in_epoch and bool(self._model.stop_training)),
            metrics=variables.read(self._metrics()),
            metric_replicas=variables.read_replicas(self._metrics()),
            logs=loop.logs and {name: value for name, value in loop.logs.items() if can_store(value)},
            untold=list(loop.untold),
            trainable=self._trainable,
            data=self._inputs.capture(),
            traces=loop.traces.capture(),
            log_sizes=csv_logs.sizes(loop.callbacks),
        )
        return state, ["all that the other callbacks change"] if loop.is_in_hook else []

    # Starting

    def _start_afresh(self, initial_epoch: int | None) -> None:
        loop, plan = self._loop, self._loop.plan
        earlier: FitState | None = self._calls.earlier
        self._inputs.go_on_from(earlier["data"] if earlier else {})
        loop.epoch, loop.batch, _ = plan.feed.passes.next_start()
        if plan.steps:
            loop.epoch, loop.batch = (earlier["epoch"], earlier["batch"]) if earlier else (0, 0)
        if initial_epoch is not None:
            loop.epoch, loop.batch = initial_epoch, 0 if plan.steps else loop.batch
        if loop.epoch >= plan.epochs > 0:
            self._calls.made.pop()
            raise ReproError(
                f"fit() has nothing to do: it begins with epoch {loop.epoch}, and trains up to epochs={plan.epochs}. "
                f"For {plan.epochs} more, pass initial_epoch=0 or epochs={loop.epoch + plan.epochs}."
            )
        if loop.entry.must_trace:  # the call that made Keras's functions has been passed over
            loop.resume = _Tracing(self)

    def _take_up(self, saved: FitState) -> None:
        loop, plan = self._loop, self._loop.plan
        self._saved, self._trainable, loop.resume = saved, saved["trainable"], self
        private_keras.set_trainable_flags(self._model, self._trainable)
        self._core.differences.add(self._inputs.load(copy.deepcopy(saved["data"])))
        loop.epoch, loop.in_epoch, loop.stopped = saved["epoch"], saved["in_epoch"], saved["stopped"]
        loop.batch = saved["batch"] if plan.steps else plan.feed.passes.next_start().batches
        loop.logs, loop.untold = copy.copy(saved["logs"]), list(saved["untold"])
        if loop.epoch >= plan.epochs:
            loop.in_epoch = False
        elif loop.batch >= (plan.steps or plan.feed.length()):
            raise ReproError(FORCED)

    def _pass_over(self, call: Call) -> None:
        loop, calls = self._loop, self._calls
        call.saved["ended"] = True
        self._inputs.load(copy.deepcopy(call.progress["data"]))
        if is_last := calls.is_saved_in(call) or bool(self._released):
            calls.begin(call, loop.callbacks, self._arguments, self._capture)
        for label, callback in loop.callbacks.items():
            if not calls.restore_listener(call, label, callback):
                with csv_logs.continued({label: callback}, {}, 0):
                    callback.on_train_begin({})  # it makes what a checkpoint can only fill, such as another model
                calls.restore_listener(call, label, callback)
        if is_last:
            self._arrive()
        loop.traces.load(call.progress["traces"])
        loop.entry.must_trace, self._model.history = True, loop.history
        self._model.stop_training = call.progress["stopped"]
        calls.passed_over(call)

    # Going on

    def begin_training(self, notify: Callable[[], None]) -> None:
        loop, saved = self._loop, self._saved
        with csv_logs.continued(loop.callbacks, saved["log_sizes"], loop.epoch):
            notify()
        self._calls.put_back(only_entries=True)  # an optimizer must have its slots before a trace makes others
        loop.traces.load(saved["traces"])
        self.trace()
        if len(saved["metrics"]) != len(self._metrics()) and loop.in_epoch:
            with isolate_rng():  # Keras makes a model's metrics when it first sees a batch
                self._model.evaluate(loop.example, steps=1, verbose=0)
            self._model.make_test_function(force=True)  # validation must trace as it did in the unbroken run
        if not loop.in_epoch:
            self._arrive()
        elif self._released:
            fit_state.restore_from_notes(copy.deepcopy(self._released[0]), loop.callbacks)
        else:
            self._calls.put_back()
            loop.use(list(self._calls.listeners.values()))

    def begin_epoch(self, notify: Callable[[], None]) -> None:
        """Callbacks need this call to get ready, but what it does to training was done before the checkpoint."""
        loop, saved = self._loop, self._saved
        notify()
        if loop.traces.capture().keys() != saved["traces"].keys():  # one of them has asked for a new trace
            loop.traces.load(saved["traces"])
            self.trace()
        self._arrive()
        variables.write(self._metrics(), saved["metrics"])
        variables.write_replicas(self._metrics(), saved["metric_replicas"])

    def trace(self) -> None:
        """Trace Keras's functions with the values that they had been traced with."""
        loop, traced = self._loop, self._loop.traces.capture()
        loop.entry.must_trace = False
        for kind in sorted(traced, key=lambda kind: traced[kind]["step"]):
            with loop.traces.as_then(traced[kind]) as differs:
                if kind == TRAIN:
                    loop.feeder.trace()
                elif kind == TEST and differs:
                    self._validate_once()

    def _validate_once(self) -> None:
        plan, options = self._loop.plan, self._loop.plan.options
        if plan.validate:
            plan.validate.trace()
        elif (data := options["validation_data"]) is not None:
            parts = private_keras.keras_of(self._model).utils.unpack_x_y_sample_weight(data)
            arguments = dict(zip(("x", "y", "sample_weight"), parts), batch_size=options["validation_batch_size"])
            self._model.evaluate(**arguments, steps=options["validation_steps"], verbose=0)

    def _arrive(self) -> None:
        loop = self._loop
        if self._released:
            notes, undo, generators = self._released
            undo.apply("fit()")
            fit_state.restore_from_notes(notes, loop.callbacks)
            set_rng_state(generators)
        elif self._calls.is_on_the_way:
            self._calls.arrive()
            loop.use(list(self._calls.listeners.values()))
        csv_logs.settle_headers(loop.callbacks)


class _Tracing:
    """Begins a new call whose steps an earlier one had traced."""

    def __init__(self, call: FitCall) -> None:
        self._call = call

    def begin_training(self, notify: Callable[[], None]) -> None:
        self._call.trace()
        notify()

    def begin_epoch(self, notify: Callable[[], None]) -> None:
        notify()
