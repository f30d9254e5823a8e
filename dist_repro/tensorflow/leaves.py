"""TensorFlow's objects that keep their state out of sight: variables, generators and tracked containers."""

from __future__ import annotations

import importlib
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dist_repro import objects
from dist_repro.checkpoint.leaves import Leaf
from dist_repro.checkpoint.unpacking import Missing
from dist_repro.tensorflow import private, private_keras, tensors, variables

#: A variable that was built from a checkpoint has, under this name, the value of each replica.
_REPLICAS = "_dist_repro_replicas"
_OF_REPLICAS = ("Mirrored", "PerReplica")
_LOOKS, _NOT_STORED = itertools.count(), object()
#: The generators that the search for changed state has come to. A checkpoint holds them once they change.
followed: weakref.WeakSet[Any] = weakref.WeakSet()


def _of_variable(variable: Any) -> object:
    return [variables.read(variables.copies(variable)), bool(variable.trainable), not isinstance(variable, tf.Variable)]


def _variable(parts: Any) -> object:
    values, trainable, is_keras = parts
    if is_keras:
        made = importlib.import_module("keras").Variable(values[0], dtype=values[0].dtype.name, trainable=trainable)
    else:
        made = private.plain_variable(values[0], trainable=trainable)
    if len(values) > 1:
        vars(made)[_REPLICAS] = values
    return made


def _assign(target: Any, source: Any) -> None:
    variables.write([target], variables.read([source]))
    variables.write(variables.copies(target), vars(source).get(_REPLICAS, ()))


def _of_generator(generator: Any) -> object:
    followed.add(generator)
    algorithm = tf.random.Algorithm(generator.algorithm).value if isinstance(generator, tf.random.Generator) else None
    return [variables.read([generator.state])[0], algorithm]


def _generator(parts: Any) -> object:
    state, algorithm = parts
    if algorithm is not None:
        return tf.random.Generator.from_state(state, tf.random.Algorithm(algorithm))
    made = importlib.import_module("keras").random.SeedGenerator(0)
    made.state.assign(state)
    return made


def _of_tensor(tensor: tf.Tensor) -> object:
    """NumPy lacks some types, so the numbers are stored as bytes."""
    if tensor.dtype in (tf.resource, tf.variant) or tf.is_symbolic_tensor(tensor):
        return id(tensor), _NOT_STORED
    flat = tensors.as_array(tensor).reshape(-1)
    return [tensor.dtype.name, tensor.shape.as_list(), flat.tolist() if flat.dtype.hasobject else flat.view(np.uint8)]


def _tensor(parts: Any) -> object:
    dtype, shape, data = tf.as_dtype(parts[0]), parts[1], parts[2]
    return tf.constant(data if dtype == tf.string else data.view(dtype.as_numpy_dtype), dtype, shape)


def _of_composite(value: Any) -> object:
    if isinstance(value, tf.distribute.DistributedValues):
        return [type(value).__name__, list(value.values)]
    if isinstance(value, tf.RaggedTensor):
        return ["ragged", list(map(_of_tensor, [value.flat_values, *value.nested_row_splits]))]
    if isinstance(value, tf.SparseTensor):
        return ["sparse", list(map(_of_tensor, [value.indices, value.values, value.dense_shape]))]
    parts = (one for one in (value.values, value.indices, value.dense_shape) if one is not None)
    return ["slices", [_of_tensor(tf.convert_to_tensor(one)) for one in parts]]


def _composite(parts: Any) -> object:
    if parts[0] in _OF_REPLICAS:
        return private.distributed_values(*parts)
    first, *rest = map(_tensor, parts[1])
    if parts[0] == "ragged":
        return tf.RaggedTensor.from_nested_row_splits(first, rest)
    return (tf.SparseTensor if parts[0] == "sparse" else tf.IndexedSlices)(first, *rest)


def _average(values: list[variables.Value]) -> object:
    made = tf.train.ExponentialMovingAverage(0.0)
    private.averages_of(made).update(enumerate(map(private.plain_variable, values)))
    return made


def _assign_average(target: Any, source: Any) -> None:
    own, saved = (list(private.averages_of(one).values()) for one in (target, source))
    if len(own) != len(saved):
        raise Missing("an ExponentialMovingAverage had averages, which a call of its apply() before the Run makes")
    variables.write(own, variables.read(saved))


def _contents(holder: Any) -> object:
    """Enough to tell that a table, a queue or another such object has changed. No checkpoint takes it."""
    if hasattr(holder, "stack"):  # its `write` returns it inside a `ShouldUseWrapper`
        held: object = private.tensors_in(holder)
    elif isinstance(holder, tf.compat.v1.train.Optimizer):
        held = holder.variables() or None
    elif isinstance(holder, tf.experimental.Optional):
        held = holder.get_value() if holder.has_value() else None
    elif isinstance(holder, tf.experimental.ExtensionType):
        held = tf.nest.flatten(holder, expand_composites=True)
    elif isinstance(holder, tf.queue.QueueBase):  # a look would take its items out
        held = next(_LOOKS) if holder.size() else None
    else:
        held = holder.export() if hasattr(holder, "insert") else id(holder)
    return held, _NOT_STORED


def _plain(value: Any) -> Any:
    """The value with built-in containers in place of those that track what is put into them."""
    if leaf_of(type(value)) not in (_KERAS_CONTAINER, _WRAPPER):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return next(cls for cls in (list, set, tuple) if isinstance(value, cls))(map(_plain, value))


def _refill(target: Any, source: Any) -> None:
    if not isinstance(target, tuple):
        target.clear()
        (target.update if isinstance(target, dict) else target.extend)(source)


VARIABLE = Leaf("tensorflow.Variable", _of_variable, _variable, _assign, is_captured=True)
_GENERATOR = Leaf(
    "tensorflow.Generator", _of_generator, _generator, lambda to, of: _assign(to.state, of.state), is_captured=True
)
_TENSOR = Leaf("tensorflow.Tensor", _of_tensor, _tensor)
#: Keras 3's containers are subclasses of the built-in ones. TensorFlow's, which Keras 2 uses too, wrap one.
_KERAS_CONTAINER = Leaf("keras container", _plain, lambda plain: plain)
_WRAPPER = Leaf("tensorflow container", _plain, tf.__internal__.tracking.wrap, _refill)
_COMPOSITE = Leaf("tensorflow composite", _of_composite, _composite, is_followed=True)
_SHAPE = Leaf("tensorflow.TensorShape", lambda one: one.as_list() if one else None, tf.TensorShape, is_followed=True)
_DTYPE = Leaf("tensorflow.DType", lambda dtype: dtype.name, tf.as_dtype, is_followed=True)
_UNSTORABLE = Leaf("tensorflow resource", _contents, lambda _: None, is_followed=True)
_AVERAGE = Leaf(
    "tensorflow.ExponentialMovingAverage",
    lambda average: variables.read(private.averages_of(average).values()),
    _average,
    _assign_average,
    is_captured=True,
)
ALL = (VARIABLE, _GENERATOR, _TENSOR, _KERAS_CONTAINER, _WRAPPER, _COMPOSITE, _SHAPE, _DTYPE, _UNSTORABLE, _AVERAGE)

_BY_CLASS_NAME = {
    **dict.fromkeys(["Variable", "DistributedVariable", "KerasVariable"], VARIABLE),
    **dict.fromkeys(["Generator", "SeedGenerator"], _GENERATOR),
    **dict.fromkeys(["TrackedList", "TrackedDict", "TrackedOrderedDict", "TrackedSet"], _KERAS_CONTAINER),
    **dict.fromkeys(["ListWrapper", "_DictWrapper", "_TupleWrapper"], _WRAPPER),
    **dict.fromkeys(["IndexedSlices", "RaggedTensor", "SparseTensor", *_OF_REPLICAS], _COMPOSITE),
    **dict.fromkeys(["LookupInterface", "QueueBase", "ShouldUseWrapper", "TensorArray"], _UNSTORABLE),
    **dict.fromkeys(["ExtensionType", "Optional"], _UNSTORABLE),
    "DType": _DTYPE,
    "EagerTensor": _TENSOR,
    "TensorShape": _SHAPE,
    "ExponentialMovingAverage": _AVERAGE,
}


@objects.remembered
def leaf_of(cls: type) -> Leaf | None:
    if issubclass(cls, tf.compat.v1.train.Optimizer):  # Keras has a class of this name too
        return _UNSTORABLE
    names = (base.__name__ for base in cls.__mro__ if private_keras.is_frameworks(base))
    return next(filter(None, map(_BY_CLASS_NAME.get, names)), None)


class _PrivateNames:
    def __contains__(self, name: object) -> bool:
        return str(name).startswith("_")


def install() -> None:
    """A `tf.train.Checkpoint` is followed like a plain object, without its own bookkeeping."""
    setattr(tf.train.Checkpoint, objects.EXEMPT, _PrivateNames())
