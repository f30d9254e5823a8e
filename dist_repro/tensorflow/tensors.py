"""TensorFlow values in a checkpoint."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from dist_repro.checkpoint.format.encoding import Decoder, Encoder, Node


def encode(value: Any, encoder: Encoder, path: str) -> Node | None:
    if not isinstance(value, tf.__internal__.EagerTensor) or value.dtype in (tf.variant, tf.resource):
        return None
    node = {"$": "tensorflow.Tensor", "dtype": value.dtype.name, "shape": value.shape.as_list()}
    if value.dtype == tf.string:
        return {**node, "strings": encoder.encode(tf.reshape(value, [-1]).numpy().tolist(), path)}
    data = encoder.add(value.dtype.name, node["shape"], lambda: np.asarray(value).reshape(-1).view(np.uint8).data)
    return {**node, "data": data}


def decode(node: Node, decoder: Decoder) -> Any:
    dtype = tf.as_dtype(node["dtype"])
    if dtype == tf.string:
        return tf.constant(decoder.decode(node["strings"]), dtype, node["shape"])
    return tf.constant(np.frombuffer(decoder.data(node), dtype.as_numpy_dtype).reshape(node["shape"]))
