"""Runs Keras's loop on our batches, and tells the core when its steps begin and end."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple, Optional, Protocol

import tensorflow as tf

from dist_repro.errors import ReproError
from dist_repro.process.steps import Outcome, Step
from dist_repro.run.core import RunCore
from dist_repro.tensorflow import fit_state, private_keras, replicas
from dist_repro.tensorflow.data.feed import NO_BATCHES, UNKNOWN, Feed
from dist_repro.tensorflow.data.inputs import Validation
from dist_repro.tensorflow.feeder import Feeder
from dist_repro.tensorflow.fit_traces import TEST, TRAIN, Traces
from dist_repro.tensorflow.state import ModelEntry

#: Keras's count of an epoch's steps. We end each epoch ourselves.
_NO_LIMIT = 2**31 - 1
FORCED = (
    "The checkpoint was forced between an epoch's last batch and its end, as by run.save() in a batch callback. fit() "
    "cannot go on from there. Take an earlier one with run.resume(step=...)."
)
#: What Keras hands its callbacks: the loss and the metrics, by name.
Logs = Optional[dict[str, object]]


class Plan(NamedTuple):
    """The arguments of a call. Without `steps`, an epoch is a pass. With it, passes run on across epochs."""

    feed: Feed
    prepare: Callable[[object], object]
    epochs: int
    steps: int | None
    #: None leaves any validation to Keras.
    validate: Validation | None
    #: The rest, for `model.fit`.
    options: dict[str, Any]


class Resume(Protocol):
    """Tells the callbacks a second time that training, or an epoch, begins."""

    def begin_training(self, notify: Callable[[], None]) -> None: ...

    def begin_epoch(self, notify: Callable[[], None]) -> None: ...


class _Stopped(Exception):
    """A resumed call has no epoch left to begin."""


class FitLoop:
    def __init__(self, core: RunCore, entry: ModelEntry, plan: Plan, callbacks: Sequence[object]) -> None:
        self.core, self.entry, self.model, self.plan = core, entry, entry.target, plan
        #: See `FitState`.
        self.epoch = self.batch = 0
        self.in_epoch = self.stopped = False
        self.logs: Logs = None
        self.untold: list[str] = []
        #: Whether the callbacks are being told something between two steps that a resume could not go on from.
        self.is_in_hook = False
        self.resume: Resume | None = None
        self.traces = Traces(core, entry)
        self._has_begun = False
        self._step: Step | None = None
        self._pass: Generator[object, None, None] | None = None
        self._list = self._callback_list(callbacks)
        self.callbacks = fit_state.by_label(self._list.callbacks)

    def _callback_list(self, callbacks: Sequence[object]) -> Any:
        loop, plan = self, self.plan

        class Driver(private_keras.keras_of(self.model).callbacks.CallbackList):  # type: ignore[misc]
            """Keras takes a ready list as it is, which lets us decide what each callback sees, and when."""

            def on_train_begin(self, logs: Logs = None) -> None:
                loop._begin_training(lambda: super(Driver, self).on_train_begin(logs))

            def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
                loop._begin_epoch(lambda: super(Driver, self).on_epoch_begin(epoch, logs))

            def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
                super().on_train_batch_begin(loop._begin_batch(), logs)
                loop.feeder.take_over()
                loop.traces.note(TRAIN)

            def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
                super().on_train_batch_end(loop.batch - 1, logs)
                loop._end_batch(logs)

            def on_test_begin(self, logs: Logs = None) -> None:
                super().on_test_begin(logs)
                loop.traces.note(TEST)

            def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
                loop._end_epoch({} if logs is None else logs, super().on_epoch_end)

            def on_train_end(self, logs: Logs = None) -> None:
                loop.is_in_hook = True
                super().on_train_end(loop.logs if logs is None else logs)
                loop.is_in_hook = False

        length, verbose = plan.steps or plan.feed.length(), plan.options["verbose"]
        self._params = {"verbose": verbose, "epochs": plan.epochs, "steps": None if length == UNKNOWN else length}
        made = Driver(callbacks, add_history=True, add_progbar=verbose != 0, model=self.model, **self._params)
        private_keras.dispatch_in_order(made)
        return made

    def use(self, callbacks: Sequence[object]) -> None:
        """Go on with these, which a resume has given their saved attributes."""
        self._list.callbacks[:] = callbacks
        self._list.set_params(dict(self._params))
        self.callbacks = fit_state.by_label(callbacks)

    @property
    def history(self) -> tf.keras.callbacks.History:
        return next(one for one in self.callbacks.values() if private_keras.is_instance(one, "callbacks.History"))

    def run(self) -> None:
        model, feed = self.model, self.plan.feed
        # Keras only builds the model from this.
        self.example = replicas.as_they_are(model.distribute_strategy, feed.preview().repeat())
        self.feeder = Feeder(model, TRAIN, self._fetch, feed.spec(), self.plan.prepare)
        options = {**self.plan.options, "epochs": self.plan.epochs, "steps_per_epoch": _NO_LIMIT, "shuffle": False}
        self.is_in_hook = True
        try:
            self.feeder.take_over()
            try:
                model.fit(self.example, callbacks=self._list, initial_epoch=self.epoch, **options)
            except _Stopped:
                model.fit(self.example, callbacks=self._list, initial_epoch=self.plan.epochs, **options)
        finally:
            self.feeder.give_back()
            if self._step is not None and self._step is self.core.progress.step:
                self.core.end_step(Outcome.RAISED)
                self.batch -= 1
            if self._pass is not None:
                feed.passes.interrupt()  # the data stays where it is
                self._pass.close()

    def _begin_training(self, notify: Callable[[], None]) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        if self.resume is None:
            notify()
            return
        self.resume.begin_training(notify)
        if self.untold:
            self._tell_of_end(self.epoch - 1, self.logs or {})
        if self.stopped and not self.in_epoch:
            raise _Stopped

    def _begin_epoch(self, notify: Callable[[], None]) -> None:
        resume, self.resume, self.is_in_hook = self.resume, None, True
        if resume and self.in_epoch:
            resume.begin_epoch(notify)
        else:
            notify()
        self.in_epoch, self.is_in_hook = True, False

    def _begin_batch(self) -> int:
        if self._pass is not None and self.plan.feed.passes.at_end():
            self._end_pass()
        self._step = self.core.begin_step()
        self.batch += 1
        return self.batch - 1

    def _fetch(self) -> object:
        feed, steps = self.plan.feed, self.plan.steps
        for _ in range(2 if steps else 1):  # a pass may have been saved at its very end
            self._pass = self._pass or feed.read()
            for batch in self._pass:
                return feed.as_tensors(batch)
            self._pass = None
        raise ReproError(FORCED if self.batch > 1 and not steps else NO_BATCHES)

    def _end_batch(self, logs: Logs) -> None:
        self.core.log(logs or {})
        self.stopped, steps = bool(self.model.stop_training), self.plan.steps
        last = self.stopped or (self.batch == steps if steps else self.plan.feed.passes.at_end())
        self.core.end_step(Outcome.FINISHED, defer_save=last)
        if last:
            self.model.stop_training = self.is_in_hook = True  # the one way to end an epoch early

    def _end_pass(self) -> None:
        batches, self._pass, passes = self._pass, None, self.plan.feed.passes
        assert batches is not None
        if passes.at_end():
            next(batches, None)
        passes.loop_ran_out()
        batches.close()

    def _end_epoch(self, logs: dict[str, object], notify: Callable[[int, Logs], None]) -> None:
        plan, epoch, every = self.plan, self.epoch, self.plan.options["validation_freq"]
        if not plan.steps or plan.feed.passes.at_end():
            self._end_pass()
        if plan.validate and ((epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every):
            logs.update({f"val_{name}": value for name, value in plan.validate(epoch, self._list).items()})
        self.epoch, self.batch, self.in_epoch, self.untold = epoch + 1, 0, False, list(self.callbacks)
        with self._only(SimpleNamespace(on_epoch_end=self._tell_of_end)):
            notify(epoch, logs)  # Keras makes plain numbers of them

    @contextmanager
    def _only(self, listener: object) -> Iterator[None]:
        self._list.callbacks = [listener]
        try:
            yield
        finally:
            self._list.callbacks = list(self.callbacks.values())

    def _tell_of_end(self, epoch: int, logs: dict[str, object]) -> None:
        """One of them may save. A resume then tells the others."""
        self.model.stop_training, self.logs, self.is_in_hook = self.stopped, logs, False
        while self.untold:
            if (callback := self.callbacks.get(self.untold.pop(0))) is not None:
                callback.on_epoch_end(epoch, logs)
        self.stopped = bool(self.model.stop_training)
