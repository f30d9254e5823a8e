"""Reads and writes this process's copies of variables, without any collective."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dist_repro.tensorflow import private


def copies(variable: Any) -> Sequence[Any]:
    """The plain variables behind a Keras or a distributed one, one for each local replica.

    Going through a distributed variable would average over workers on reading, or broadcast on writing.
    """
    variable = private.backing_variable(variable)
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else (variable,)


def read(variables: Iterable[Any]) -> list[Any]:
    """The variables' values: arrays, or tensors for the types that NumPy lacks."""
    tensors = [copies(variable)[0].read_value() for variable in variables]
    return [tensor if tensor.dtype in (tf.bfloat16, tf.string) else np.asarray(tensor).copy() for tensor in tensors]


def write(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values):
        for copy in copies(variable):
            copy.assign(value)


def read_replicas(variables: Iterable[Any]) -> dict[int, list[Any]]:
    """By index, every copy of the variables whose local replicas differ, as a metric's or a moving average's may."""
    values = {index: read(all_of) for index, one in enumerate(variables) if len(all_of := copies(one)) > 1}
    return {i: of for i, of in values.items() if len({np.asarray(value).tobytes() for value in of}) > 1}


def write_replicas(variables: Sequence[Any], values: Mapping[int, Sequence[Any]]) -> None:
    for index, by_replica in values.items():
        write(copies(variables[index]), by_replica)
