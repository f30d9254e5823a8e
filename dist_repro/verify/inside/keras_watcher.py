"""Follows Keras's `fit` with a callback, on any backend. The batches stay inside its traced function."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import Any, Callable

from dist_repro.trace.lines import Record
from dist_repro.verify.inside import session as sessions
from dist_repro.verify.reports import Delivery, Evidence


def _digest(variables: Iterable[Any]) -> str:
    import numpy as np

    from dist_repro.trace import fingerprints

    return fingerprints.of([np.asarray(variable.numpy()) for variable in variables]).result()


def _is_seed(variable: object) -> bool:
    return "seed_generator" in getattr(variable, "path", "")


def install(name: str) -> None:
    keras, session = sys.modules[name], sessions.current()
    if not hasattr(keras, "Model"):
        return

    class Watcher(keras.callbacks.Callback):  # type: ignore[misc,name-defined]
        def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
            if session.active:
                with session.guarded():
                    self._begin(batch)

        def on_train_batch_end(self, batch: int, logs: object = None) -> None:
            if session.active:
                with session.guarded():
                    self._end()

        def _weights(self) -> list[Any]:
            try:
                return list(self.model.trainable_weights)
            except ValueError:  # Keras 2, before a model's first batch
                return []

        def _begin(self, batch: int) -> None:
            session.before_update()
            session.report.in_keras = True
            session.report.epoch_length = length = self.params.get("steps") or 0
            if session.number and not batch:
                session.report.pass_ends.append(session.number)
            optimizer = self.model.optimizer
            slots = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
            before = {"optimizer": _digest(one for one in slots if "learning_rate" not in one.name)}
            if hasattr(rate := getattr(optimizer, "learning_rate", None), "numpy"):
                before["learning rate"] = _digest([rate])
            self._record: Record = {
                "before": {"weights": _digest(self._weights()), **before} if self._weights() else before,
                "evidence": dict(Evidence(loader=Delivery(position=batch, length=length))),
            }

        def _end(self) -> None:
            from dist_repro.verify.inside import variables

            model, record = self.model, self._record
            seeds = [one for one in model.non_trainable_variables if _is_seed(one)]
            record["generators"] = {"keras": _digest(seeds)} if seeds else {}
            record["after"] = {"weights": _digest(self._weights())}
            if buffers := [one for one in model.non_trainable_weights if not _is_seed(one)]:
                record["after"]["buffers"] = _digest(buffers)
            session.add(record, lambda _: {"weights": _digest(model.trainable_weights)})
            if session.plan and session.number:
                live = list(variables.reachable(variables.live()))
                variables.record(session.home, session.rank, session.number - 1, live, self._weights())

    def fit(stock: Callable[..., object], model: object, /, *args: object, **kwargs: object) -> object:
        call = inspect.signature(stock).bind(model, *args, **kwargs)
        callbacks = call.arguments.get("callbacks") or []
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks.append(watcher := Watcher())
            watcher.set_model(model)
            watcher.set_params(callbacks.params)
        else:
            call.arguments["callbacks"] = [
                *(callbacks if isinstance(callbacks, (list, tuple)) else [callbacks]),
                Watcher(),
            ]
        return stock(*call.args, **call.kwargs)

    session.patch(keras.Model, "fit", fit)
    session.note_evaluations(keras.Model, "evaluate", lambda *_, **__: True)
