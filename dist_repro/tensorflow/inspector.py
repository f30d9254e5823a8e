"""Shows `state.heap` where the objects of TensorFlow and Keras keep what training may change.

Their variables and generators are in `leaves.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.state.signatures import SCALARS
from dist_repro.tensorflow import leaves, private_data, private_keras, tensors, trace_digests

#: The public attributes in which Keras keeps its own machinery. All its private ones are that, too.
_MACHINERY = frozenset(
    """build built call compiled compiled_loss compiled_metrics history input_names inputs name optimizer output_names
    outputs predict_function result steps_per_execution stop_evaluating stop_predicting stop_training supports_jit
    test_function train_function train_tf_function update_state""".split()  # noqa: SIM905
)
_TRAINABLE = "trainable"


def is_tensor(value: object) -> bool:
    """A tensor never changes, and so counts as a plain value."""
    return False


def is_array(value: object) -> bool:
    return False


def version(array: object) -> None:
    return None


def hooks(owner: object) -> dict[str, object]:
    return {}


def synchronize() -> None:
    """Reading a variable waits for the ops that write it."""


def with_gradient(tensor: Any, lost: str | None) -> Any:
    return tensor


def is_part(value: object) -> bool:
    return is_module(value) or saves_itself(value)


def saves_itself(value: object) -> bool:
    return private_keras.is_optimizer(value)


def recipe(value: Any) -> object:
    return list(map(_of_stage, private_data.stages_of(value))) if issubclass(type(value), tf.data.Dataset) else None


def _of_stage(stage: tf.data.Dataset) -> object:
    functions = [trace_digests.of_trace(trace, {}) for trace in private_data.traces_of(stage)]
    return private_data.kind_of_stage(stage), functions, list(map(_portable, private_data.options_of(stage)))


def _portable(option: Any) -> object:
    """Of a path only the last part counts, since each host may keep the data somewhere else."""
    if tf.is_tensor(option) and option.dtype == tf.string:
        return b"\0".join(text.rpartition(b"/")[2] for text in tensors.as_array(option).flat)
    return option


def is_module(value: object) -> bool:
    if issubclass(type(value), tf.Module):
        return not saves_itself(value)
    return private_keras.is_layer(value) or private_keras.is_metric(value)


def is_layer_with_weights(owner: object, value: Any) -> bool:
    return private_keras.is_layer(value) and private_keras.is_built(value) and bool(value.weights)


@objects.remembered
def _users_names(cls: type) -> frozenset[str]:
    """The names that the user's own methods mention."""
    methods = (one for base in cls.__mro__ if classes.is_users(base) for one in classes.functions_in(vars(base)))
    return frozenset(name for method in methods for name in method.__code__.co_names)


def _attributes(owner: object) -> dict[str, object]:
    own = _users_names(type(owner))
    return {
        name: private_keras.unwrapped(value)
        for name, value in objects.followed_attributes(owner).items()
        if name not in _MACHINERY and (name[0] != "_" or (name in own and not private_keras.is_bookkeeping(name)))
    }


def fields(owner: object, *, with_weights: bool) -> dict[str, object] | None:
    if saves_itself(owner):  # its entry has its variables
        found = {name: value for name, value in _attributes(owner).items() if type(value) in SCALARS}
        return found | private_keras.schedule_of(owner)
    if not is_module(owner):
        return None
    own = dict(weights(owner))
    held = set(map(id, own.values()))
    found = {name: value for name, value in _attributes(owner).items() if id(value) not in held}
    if private_keras.is_layer(owner):
        found[_TRAINABLE] = private_keras.own_trainable(owner)
        found |= {f"{name} {_TRAINABLE}": bool(weight.trainable) for name, weight in own.items()}
        found |= {f"layer {index}": layer for index, layer in enumerate(private_keras.sublayers(owner))}
        found |= {f"seeds {index}": one for index, one in enumerate(private_keras.made_generators(owner))}
    return found | (own if with_weights else {})


def optimizer_parts(owner: object) -> Iterator[tuple[object, str, object]]:
    """There are none to find anew, since loading writes into an optimizer's variables."""
    return iter(())


def weights(owner: object) -> Iterator[tuple[str, Any]]:
    if private_keras.is_layer(owner) or private_keras.is_metric(owner):
        yield from ((f"weight {index}", weight) for index, weight in enumerate(private_keras.own_weights(owner)))


def assign(owner: Any, name: str, value: Any) -> bool:
    if not is_module(owner):
        return False
    present = vars(owner).get(name)
    if name == _TRAINABLE and private_keras.is_layer(owner):
        private_keras.set_own_trainable(owner, value)
    elif name.endswith(f" {_TRAINABLE}"):
        weight = dict(weights(owner)).get(name.rpartition(" ")[0])
        if weight is not None and not isinstance(weight, tf.Variable):  # TensorFlow's own flag is fixed
            weight.trainable = value
    elif private_keras.is_variable(present) and private_keras.is_variable(value) and present.shape == value.shape:
        leaves.VARIABLE.write(present, value)  # type: ignore[misc]  # a traced function may have captured it
    else:
        return " " in name  # the layer's own code makes its layers and weights
    return True
