"""Where a call of `fit` stands, as a checkpoint holds it. Its callbacks are saved like the script's variables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import tensorflow as tf

from dist_repro.rng import global_generators
from dist_repro.tensorflow import private_keras, variables


class FitState(TypedDict):
    epoch: int
    #: How many of the epoch's batches have been begun.
    batch: int
    in_epoch: bool
    #: Whether a callback has stopped training.
    stopped: bool
    metrics: list[variables.Value]
    metric_replicas: variables.ByReplica
    #: The logs of the last epoch, and the callbacks that have yet to be told of its end.
    logs: dict[str, object] | None
    untold: list[str]
    #: See `private_keras.trainable_flags`. They are from the start of the call.
    trainable: list[list[bool]]
    #: See `Inputs.capture`, `Traces.capture` and `csv_logs.sizes`.
    data: dict[str, Any]
    traces: dict[str, Any]
    log_sizes: dict[str, int]


def by_label(callbacks: Sequence[object]) -> dict[str, Any]:
    """Name callbacks by their classes, so that one on rank 0 only, or a new one, shifts no other."""
    seen, found = Counter[str](), {}
    for callback in callbacks:
        name = type(callback).__name__
        found[f"{name} {seen[name]}"] = callback
        seen[name] += 1
    return found


# Release 0.2.0 kept the last call, and its callbacks, in the model's notes.


def from_notes(notes: Mapping[str, Any]) -> FitState:
    return FitState(
        epoch=notes["epoch"],
        batch=notes["batch"],
        in_epoch=notes["in_epoch"],
        stopped=notes["stopped"],
        metrics=notes["metrics"],
        metric_replicas=notes["metric replicas"],
        logs=None,
        untold=[],
        trainable=[],
        data={},
        traces={},
        log_sizes={},
    )


def restore_from_notes(notes: Mapping[str, Any], callbacks: Mapping[str, tf.keras.callbacks.Callback]) -> None:
    for label in notes["callbacks"].keys() & callbacks.keys():
        callback, state = callbacks[label], notes["callbacks"][label]
        if "state_dict" in state:
            callback.load_state_dict(state["state_dict"])
            continue
        if state["monitoring"]:
            private_keras.choose_monitor_op(callback)
        for name, value in state["attributes"].items():
            if kind := global_generators.kind_of(vars(callback).get(name)):
                kind.set(getattr(callback, name), kind.unpack(value))
            else:
                setattr(callback, name, value)
