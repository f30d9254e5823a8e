"""Fingerprints of TensorFlow's tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dist_repro.tensorflow import variables
from dist_repro.trace import fingerprints
from dist_repro.trace.fingerprints import Part


def _array(value: Any) -> Any:
    if isinstance(value, tf.Variable):
        value = variables.copies(value)[0].read_value() if tf.executing_eagerly() else None
    if not isinstance(value, tf.__internal__.EagerTensor) or value.dtype in (tf.variant, tf.resource):
        return None
    return np.asarray(value, object if value.dtype == tf.string else None)


def part(value: Any) -> Part | None:
    if isinstance(value, tf.distribute.DistributedValues):
        if len(value.values) > 1 and not isinstance(value, tf.Variable):
            return fingerprints.of(list(value.values)).result().encode()
        value = value.values[0]
    if isinstance(value, (tf.RaggedTensor, tf.SparseTensor)):
        return fingerprints.of(tf.nest.flatten(value, expand_composites=True)).result().encode()
    array = _array(value)
    return None if array is None else fingerprints.of_array(array)


def scalar(value: Any) -> bool | int | float | None:
    array = _array(value)
    number = array.item() if array is not None and array.size == 1 else None
    return number if isinstance(number, (bool, int, float)) else None
