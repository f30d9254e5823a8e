"""What `fit` needs to go on, which Keras itself has no way to save: its place, its metrics and its callbacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

import tensorflow as tf

from dist_repro.checkpoint.encoding import Encoder
from dist_repro.errors import ReproError
from dist_repro.rng import global_generators
from dist_repro.tensorflow import private, variables

#: Stock callbacks that only report. Their attributes describe open files and terminals.
_REPORTERS = {"ProgbarLogger", "CSVLogger", "TensorBoard", "RemoteMonitor"}
_NOT_STATE = {"model", "_model", "params", "validation_data"}


class SavedCallback(TypedDict, total=False):
    """It has either the callback's own `state_dict`, or the other two fields."""

    state_dict: object
    attributes: dict[str, object]
    #: Whether it had chosen between minimising and maximising what it monitors.
    monitoring: bool


#: It stands apart because its key has a space.
_MetricReplicas = TypedDict("_MetricReplicas", {"metric replicas": variables.ByReplica})


class _Rare(TypedDict, total=False):
    #: Whether the state has been loaded from a checkpoint, for the next call of `fit` to go on from.
    resumed: bool
    #: If a callback has had the step traced again, whether each layer was trainable then.
    trainable: list[bool]


class FitState(_MetricReplicas, _Rare):
    """Where a call of `fit` stands. It is stored in the model's notes."""

    #: The argument of that name, which tells one call of `fit` from another.
    epochs: int
    epoch: int
    #: How many of the epoch's batches have been begun.
    batch: int
    in_epoch: bool
    #: Whether a callback has stopped training.
    stopped: bool
    metrics: list[variables.Value]
    callbacks: dict[str, SavedCallback]


def _attributes(callback: tf.keras.callbacks.Callback) -> dict[str, tuple[object, object]]:
    """Each attribute that a checkpoint can hold: its value, and a tree that changes when it does."""
    found = {}
    for name, value in vars(callback).items():
        if kind := global_generators.kind_of(value):
            value = kind.pack(kind.get(value))
        try:
            if name not in _NOT_STATE:
                found[name] = value, Encoder().encode(value, name)
        except ReproError:
            continue
    return found


class CallbackState:
    """Saves the callbacks' attributes that have changed during `fit`. The others are options, which a user may edit."""

    def __init__(self, callbacks: Sequence[tf.keras.callbacks.Callback]) -> None:
        self._callbacks: dict[str, tf.keras.callbacks.Callback] = {}
        for callback in callbacks:
            name = type(callback).__name__
            if not _REPORTERS & {cls.__name__ for cls in type(callback).__mro__}:
                # Keyed by class, so that a callback on rank 0 only, or a new one, shifts no other.
                self._callbacks[f"{name} {sum(key.startswith(f'{name} ') for key in self._callbacks)}"] = callback
        self._initial = {key: _attributes(callback) for key, callback in self._callbacks.items()}
        self._changed: dict[str, set[str]] = {key: set() for key in self._callbacks}

    def capture(self) -> dict[str, SavedCallback]:
        return {key: self._capture(key, callback) for key, callback in self._callbacks.items()}

    def _capture(self, key: str, callback: tf.keras.callbacks.Callback) -> SavedCallback:
        if hasattr(callback, "state_dict"):
            return {"state_dict": callback.state_dict()}
        now, initial = _attributes(callback), self._initial[key]
        self._changed[key].update(name for name in now if name not in initial or now[name][1] != initial[name][1])
        return {
            "attributes": {name: value for name, (value, _) in now.items() if name in self._changed[key]},
            "monitoring": getattr(callback, "monitor_op", None) is not None,
        }

    def restore(self, saved: dict[str, SavedCallback]) -> None:
        for key in saved.keys() & self._callbacks.keys():
            callback, state = self._callbacks[key], saved[key]
            if "state_dict" in state:
                callback.load_state_dict(state["state_dict"])
                continue
            if state["monitoring"]:
                private.choose_monitor_op(callback)
            self._changed[key].update(state["attributes"])
            for name, value in state["attributes"].items():
                if kind := global_generators.kind_of(vars(callback).get(name)):
                    kind.set(getattr(callback, name), kind.unpack(value))
                else:
                    setattr(callback, name, value)
