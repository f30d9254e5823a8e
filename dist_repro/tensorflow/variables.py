"""Reads and writes this process's copies of variables, without any collective."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Union

import numpy as np
import tensorflow as tf

from dist_repro.tensorflow import private_keras
from dist_repro.tensorflow.private import Variable
from dist_repro.trace import fingerprints

#: An array, or a tensor for the types that NumPy lacks.
Value = Union[np.ndarray, tf.Tensor]
#: By a variable's index, its value on each local replica.
ByReplica = dict[int, list[Value]]


def copies(variable: Variable) -> Sequence[tf.Variable]:
    """The plain variables behind a Keras or a distributed one, one for each local replica.

    Going through a distributed variable would average over workers on reading, or broadcast on writing.
    """
    backing = private_keras.backing_variable(variable)
    return tuple(backing.values) if isinstance(backing, tf.distribute.DistributedValues) else (backing,)


def first_copy(variable: Variable) -> tf.Variable:
    return copies(variable)[0]


def read(variables: Iterable[Variable]) -> list[Value]:
    tensors = [first_copy(variable).read_value() for variable in variables]
    return [tensor if tensor.dtype in (tf.bfloat16, tf.string) else np.asarray(tensor).copy() for tensor in tensors]


def write(variables: Sequence[Variable], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values):
        for copy in copies(variable):
            copy.assign(value)


def read_replicas(variables: Iterable[Variable]) -> ByReplica:
    """Return every copy of the variables whose local replicas differ, as a metric's or a moving average's may."""
    values = {index: read(all_of) for index, one in enumerate(variables) if len(all_of := copies(one)) > 1}
    return {index: of for index, of in values.items() if len({fingerprints.of(value).result() for value in of}) > 1}


def write_replicas(variables: Sequence[Variable], values: ByReplica) -> None:
    for index, by_replica in values.items():
        write(copies(variables[index]), by_replica)
