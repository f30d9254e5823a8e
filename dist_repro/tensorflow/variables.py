"""Reads and writes this process's copies of variables, without any collective."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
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
    """Arrays, or tensors for the types that NumPy lacks."""
    tensors = [copies(variable)[0].read_value() for variable in variables]
    return [tensor if tensor.dtype in (tf.bfloat16, tf.string) else np.asarray(tensor).copy() for tensor in tensors]


def write(variables: Sequence[Any], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values):
        for copy in copies(variable):
            copy.assign(value)
