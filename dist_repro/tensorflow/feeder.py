"""Runs Keras's functions for training and testing on our batches."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from dist_repro.tensorflow import private_keras
from dist_repro.tensorflow.private import need


class _Fed:
    """Stands in for one of Keras's functions."""

    def __init__(self, stock: object, step: Any, fetch: Callable[[], object]) -> None:
        self.stock, self.step, self._fetch = stock, step, fetch
        #: Its one trace, once the first call has made any variables. Looking that up takes a millisecond.
        self._trace: Any = None

    def __call__(self, iterator: object) -> object:
        if self._trace is not None and not tf.config.functions_run_eagerly():
            return self._trace(self._fetch())
        logs = self.step(self._fetch())
        if hasattr(self.step, "get_concrete_function") and not tf.config.functions_run_eagerly():
            self._trace = self.step.get_concrete_function()
        return logs


def stock_function(model: tf.keras.Model, name: str) -> object:
    """Keras's own "train_function" or "test_function"."""
    if need(model, name) is None:
        need(model, f"make_{name}")()
    found = getattr(model, name)
    return found.stock if isinstance(found, _Fed) else found


class Feeder:
    """Has one of the model's functions run on what `fetch` returns, after `prepare`, and leave Keras's iterator alone.

    There is one trace for all batch sizes. Keras 3 would trace for the first size and generalise for the next, the two
    graphs can round differently, and a resume may meet the sizes in another order.
    """

    def __init__(
        self,
        model: tf.keras.Model,
        name: str,
        fetch: Callable[[], object],
        spec: object,
        prepare: Callable[[object], object],
    ) -> None:
        self._model, self._name, self._fetch, self._spec, self._prepare = model, name, fetch, spec, prepare
        self._ours: _Fed | None = None

    def take_over(self) -> _Fed:
        """Call it before each step, since a callback may have had Keras make its function anew."""
        model = self._model
        stock: Any = stock_function(model, self._name)
        if self._ours is None or self._ours.stock is not stock:
            keras3 = private_keras.is_keras3(private_keras.keras_of(model))
            inner = stock if keras3 or model.run_eagerly else need(stock, "python_function")

            def run(batch: object) -> object:
                return inner(iter([self._prepare(batch)]))

            step = run if model.run_eagerly else tf.function(run, input_signature=[self._spec], autograph=not keras3)
            self._ours = _Fed(stock, step, self._fetch)
        vars(model)[self._name] = self._ours
        return self._ours

    def trace(self) -> None:
        if not self._model.run_eagerly:
            self.take_over().step.get_concrete_function()

    def give_back(self) -> None:
        if self._ours is not None and getattr(self._model, self._name) is self._ours:
            vars(self._model)[self._name] = self._ours.stock
