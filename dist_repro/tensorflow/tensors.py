"""Turns TensorFlow's tensors into bytes, for checkpoints and for fingerprints."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dist_repro.checkpoint.encoding import Decoder, Encoder, Node
from dist_repro.tensorflow import private_keras, variables
from dist_repro.trace import fingerprints
from dist_repro.trace.fingerprints import Part


def _has_data(value: object) -> bool:
    return isinstance(value, tf.__internal__.EagerTensor) and value.dtype not in (tf.variant, tf.resource)


def as_array(tensor: tf.Tensor) -> np.ndarray:
    """`np.asarray` fails on a scalar of a type that NumPy lacks."""
    return np.asarray(tensor if tensor.shape.rank else tensor.numpy(), object if tensor.dtype == tf.string else None)


def encode(value: Any, encoder: Encoder, path: str) -> Node | None:
    if not _has_data(value):
        return None
    node = {"$": "tensorflow.Tensor", "dtype": value.dtype.name, "shape": value.shape.as_list()}
    if value.dtype == tf.string:
        return {**node, "strings": encoder.encode(tf.reshape(value, [-1]).numpy().tolist(), path)}
    data = encoder.add(value.dtype.name, node["shape"], lambda: as_array(value).reshape(-1).view(np.uint8).data)
    return {**node, "data": data}


def decode(node: Node, decoder: Decoder) -> tf.Tensor:
    dtype = tf.as_dtype(node["dtype"])
    if dtype == tf.string:
        return tf.constant(decoder.decode(node["strings"]), dtype, node["shape"])
    return tf.constant(np.frombuffer(decoder.data(node), dtype.as_numpy_dtype).reshape(node["shape"]))


def _array(value: Any) -> np.ndarray | None:
    if private_keras.is_variable(value):
        value = variables.first_copy(value).read_value() if tf.executing_eagerly() else None
    return as_array(value) if _has_data(value) else None


def part(value: object) -> Part | None:
    if isinstance(value, tf.distribute.DistributedValues):
        if len(value.values) > 1 and not isinstance(value, tf.Variable):
            return fingerprints.of(list(value.values)).result().encode()
        value = value.values[0]
    if isinstance(value, (tf.RaggedTensor, tf.SparseTensor)):
        return fingerprints.of(tf.nest.flatten(value, expand_composites=True)).result().encode()
    array = _array(value)
    return None if array is None else fingerprints.of_array(array)


def scalar(value: object) -> bool | int | float | None:
    array = _array(value)
    number = array.item() if array is not None and array.size == 1 else None
    return number if isinstance(number, (bool, int, float)) else None
