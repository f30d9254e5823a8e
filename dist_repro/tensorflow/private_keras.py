"""The private attributes of Keras 2 and 3 that we rely on, and how their objects are told apart."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import Any, Callable

import tensorflow as tf

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.tensorflow.private import Generator, Optimizer, Variable, keras_modules, module, need


@functools.cache
def is_keras3(keras: ModuleType) -> bool:
    return keras.__name__ == "keras" and not keras.__version__.startswith("2.")


def is_frameworks(cls: type) -> bool:
    """Whether TensorFlow or Keras has defined a class."""
    return objects.package_of(cls.__module__) in classes.TENSORFLOW


@objects.remembered
def _keras_of_class(cls: type) -> ModuleType | None:
    packages = {objects.package_of(base.__module__) for base in cls.__mro__}
    found = (keras for keras in keras_modules() if keras.__name__ in packages)
    return next((keras for keras in found if not is_keras3(keras) or keras.backend.backend() == "tensorflow"), None)


def _find_keras(value: object) -> ModuleType | None:
    return _keras_of_class(type(value))


def keras_of(value: object) -> ModuleType:
    """Return the Keras that a layer, optimizer or callback belongs to."""
    keras = _find_keras(value)
    assert keras is not None
    return keras


def _of_keras3(value: object) -> bool:
    return (keras := _find_keras(value)) is not None and is_keras3(keras)


def is_instance(value: object, name: str) -> bool:
    """Whether the value is of the class that has this name in its own Keras."""
    return (keras := _find_keras(value)) is not None and isinstance(value, need(keras, name))


def is_layer(value: object) -> bool:
    return is_instance(value, "layers.Layer") and not is_metric(value)


def is_metric(value: object) -> bool:
    return is_instance(value, "metrics.Metric")


def is_py_dataset(value: object) -> bool:
    return is_instance(value, "utils.Sequence")


def is_optimizer(value: object) -> bool:
    return _find_keras(value) is not None and hasattr(value, "apply_gradients") and not isinstance(value, type)


def is_variable(value: object) -> bool:
    return isinstance(value, tf.Variable) or (_of_keras3(value) and is_instance(value, "Variable"))


def is_generator(value: object) -> bool:
    return isinstance(value, tf.random.Generator) or (_of_keras3(value) and is_instance(value, "random.SeedGenerator"))


def keras_global_seeds(*, create: bool) -> Any:
    """Keras 3's generator for `keras.random.*` calls that pass no seed, or None."""
    keras = sys.modules.get("keras")
    if keras is None or not hasattr(keras, "__version__") or not is_keras3(keras):
        return None
    if need(keras, "backend.backend")() != "tensorflow":
        return None
    if create:
        return need(module("keras.src.random.seed_generator"), "global_seed_generator")()
    return need(module("keras.src.backend.common.global_state"), "get_global_attribute")("global_seed_generator")


def global_policy(keras: ModuleType) -> str:
    """Keras 3's public getter would fix it, so that a later `set_floatx` had no effect."""
    if not is_keras3(keras):
        return str(keras.mixed_precision.global_policy().name)
    policy = need(module("keras.src.backend.common.global_state"), "get_global_attribute")("dtype_policy")
    return str(policy.name if policy else keras.backend.floatx())


def forget_keras2_seed() -> None:
    """After `set_random_seed`, Keras 2 seeds new layers from a hidden generator instead of from `random`."""
    for keras in keras_modules():
        if not is_keras3(keras):
            need(module(f"{keras.__name__}.src.backend"), "_SEED_GENERATOR").generator = None


def is_built(layer: tf.keras.layers.Layer) -> bool:
    """A model that only holds built layers and has its own `train_step`, such as a GAN, is never called."""
    try:
        return bool(layer.built or layer.weights)
    except ValueError:  # Keras 2, for an unbuilt model
        return False


def layers_of(layer: tf.keras.layers.Layer) -> list[tf.keras.layers.Layer]:
    return list(need(layer, "_flatten_layers")())  # `submodules` raises on an LSTM in Keras 2


def weights_of(model: tf.keras.layers.Layer) -> list[Variable]:
    """Return the weights in the order that they have while no layer is frozen.

    Keras 2 lists a block's trainable weights first, so there `weights` changes its order with `trainable`.
    """
    layers = [] if _of_keras3(model) else layers_of(model)
    frozen = [layer for layer in layers if not need(layer, "_trainable")]
    try:
        for layer in frozen:
            vars(layer)["_trainable"] = True
        return list(filter(is_variable, model.weights))  # Keras 2 also lists a lookup layer's vocabulary
    finally:
        for layer in frozen:
            vars(layer)["_trainable"] = False


def layer_generators(layer: tf.keras.layers.Layer) -> Iterator[Generator]:
    """The generators that one layer holds. No Keras format saves them."""
    yield from (value for value in vars(layer).values() if isinstance(value, tf.random.Generator))
    if _of_keras3(layer):
        yield from need(layer, "_seed_generators")
    elif hasattr(layer, "_random_generator"):
        need(layer, "_random_generator._maybe_init")()
        if (generator := need(layer, "_random_generator._generator")) is not None:
            yield generator


def made_generators(layer: tf.keras.layers.Layer) -> list[Generator]:
    """The generators that Keras has made for one layer so far."""
    if _of_keras3(layer):
        return list(need(layer, "_seed_generators"))
    return list(layer_generators(layer))


def sublayers(layer: tf.keras.layers.Layer) -> list[tf.keras.layers.Layer]:
    return list(need(layer, "_flatten_layers")(include_self=False, recursive=False))


def own_weights(owner: object) -> list[Variable]:
    """Of a layer or a metric, without those of its parts."""
    names = ["_trainable_weights", "_non_trainable_weights"]
    if _of_keras3(owner):
        names = ["_variables"] if is_metric(owner) else ["_trainable_variables", "_non_trainable_variables"]
    return [weight for name in names for weight in need(owner, name) if is_variable(weight)]


def own_trainable(layer: tf.keras.layers.Layer) -> bool:
    return bool(need(layer, "_trainable"))


def set_own_trainable(layer: tf.keras.layers.Layer, trainable: bool) -> None:
    """The public setter also changes the layers inside."""
    vars(layer)["_trainable"] = trainable


def trainable_flags(model: tf.keras.Model) -> list[list[bool]]:
    """Each layer's flag now, and as it was compiled. Where they differ, Keras 2's `fit` swaps them while it runs."""
    compiled = getattr(model, "_compiled_trainable_state", {})
    return [[own_trainable(one), bool(compiled.get(one, own_trainable(one)))] for one in layers_of(model)]


def set_trainable_flags(model: tf.keras.Model, flags: Sequence[Sequence[bool]]) -> None:
    compiled = getattr(model, "_compiled_trainable_state", {})
    for layer, (now, then) in zip(layers_of(model), flags):
        set_own_trainable(layer, now)
        compiled[layer] = then


def is_bookkeeping(name: str) -> bool:
    """Whether it is one of Keras's private attributes that users' code is known to read."""
    return name.startswith(("_self_", "_compile", "_loss", "_metrics", "_layers", "_trainable", "_tracke", "_built"))


def unwrapped(value: Any) -> object:
    """The list, dict or tuple inside a container that TensorFlow has wrapped to track it."""
    if type(value).__name__ == "ListWrapper":
        return need(value, "_storage")
    return value.__wrapped__ if type(value).__name__ in ("_DictWrapper", "_TupleWrapper") else value


def schedule_of(optimizer: object) -> dict[str, object]:
    """By the name of its attribute, an optimizer's learning rate, unless that is a variable."""
    rate = vars(optimizer).get("_learning_rate")
    return {} if rate is None or is_variable(rate) else {"_learning_rate": rate}


def _inner(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)  # under a LossScaleOptimizer


def _is_legacy(optimizer: Optimizer) -> bool:
    return hasattr(_inner(optimizer), "_create_all_weights")


def optimizer_variables(optimizer: Any) -> list[Variable]:
    """All of them. `variables` can leave out the learning rate, the loss scale and Nadam's product."""
    keras = keras_of(optimizer)
    if _is_legacy(optimizer):
        need(_inner(optimizer), "_create_hypers")()
        need(optimizer, "iterations")  # reading it makes it
    listed = list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)
    if is_keras3(keras):
        attributes = sorted(vars(optimizer).items()) + sorted(vars(_inner(optimizer)).items())
        others = [value for _, value in attributes if isinstance(value, keras.Variable)]
    else:
        others = [part for part in tf.train.TrackableView(optimizer).descendants() if isinstance(part, tf.Variable)]
    return list({id(variable): variable for variable in listed + others}.values())


def optimizer_settings(optimizer: Optimizer) -> list[Variable]:
    """Its count of updates, and its learning rate if that is a variable."""
    inner = _inner(optimizer)
    count = vars(inner).get("_iterations")
    rate = need(inner, "_hyper").get("learning_rate") if _is_legacy(optimizer) else vars(inner).get("_learning_rate")
    return [one for one in (count, rate) if one is not None and is_variable(one)]


def backing_variable(variable: Variable) -> tf.Variable:
    """The TensorFlow variable inside Keras 3's, or inside Keras 2's wrapper for mixed precision."""
    if not isinstance(variable, tf.Variable):
        variable = need(variable, "_value")
    return getattr(variable, "_variable", variable)


def variable_key(variable: Variable) -> object:
    """What an optimizer knows a model's variable by."""
    if not isinstance(variable, tf.Variable):
        return id(variable)
    return need(variable, "_unique_id")


def optimized_keys(optimizer: Optimizer) -> list[object]:
    """The keys of the variables that an optimizer has built slots for, in its order."""
    if _of_keras3(optimizer):
        return [variable_key(variable) for variable in need(optimizer, "_trainable_variables")]
    inner = _inner(optimizer)
    return list(need(inner, "_slots") if _is_legacy(optimizer) else getattr(inner, "_index_dict", ()))


def build_optimizer(optimizer: Optimizer, variables: list[Variable]) -> None:
    if not _of_keras3(optimizer):
        optimizer = _inner(optimizer)
    strategy = getattr(optimizer, "_distribution_strategy", None)
    with nullcontext() if strategy is None or tf.distribute.has_strategy() else strategy.scope():
        need(optimizer, "_create_all_weights" if _is_legacy(optimizer) else "build")(variables)


def after_build(optimizer: Optimizer, callback: Callable[[], None]) -> None:
    """Call back once, when its first update has made its slots. That may be while a function is being traced."""
    owner: Any = optimizer if _of_keras3(optimizer) else _inner(optimizer)
    name = "_create_all_weights" if _is_legacy(optimizer) else "build"
    stock = need(owner, name)

    def build(variables: object) -> None:
        vars(owner)[name] = stock
        with tf.init_scope():
            stock(variables)
            callback()

    vars(owner)[name] = build


def counts_in_python(optimizer: Optimizer) -> bool:
    """Keras 2's Nadam has a counter that advances while tracing, so its updates depend on when that was."""
    bases = type(_inner(optimizer)).__mro__
    return not _of_keras3(optimizer) and not _is_legacy(optimizer) and any(c.__name__ == "Nadam" for c in bases)


def class_weigher(model: tf.keras.Model, class_weight: Mapping[int, float]) -> Callable[..., object]:
    """Keras's function that adds sample weights to `x, y`."""
    keras = keras_of(model)
    if is_keras3(keras):
        make = need(module("keras.src.trainers.data_adapters.tf_dataset_adapter"), "make_class_weight_map_fn")
    else:
        make = need(module(f"{keras.__name__}.src.engine.data_adapter"), "_make_class_weight_map_fn")
    weigh: Callable[..., object] = tf.function(lambda *batch: make(class_weight)(*batch))
    return weigh


def steps_per_execution(model: tf.keras.Model) -> int:
    count = model.steps_per_execution  # a variable in Keras 2
    return int(count.numpy() if hasattr(count, "numpy") else count)


def choose_monitor_op(callback: tf.keras.callbacks.Callback) -> None:
    """Keras 3 does this at a callback's first epoch end, and flips the sign of `min_delta` as it does."""
    if getattr(callback, "monitor_op", False) is None:
        need(callback, "_set_monitor_op")()


def dispatch_in_order(callback_list: tf.keras.callbacks.CallbackList) -> None:
    """Keras 3 may hand batch callbacks to threads, where a save would see them half done."""
    callback_list._async_train = False


def is_on_tpu(variable: Variable) -> bool:
    strategy = getattr(backing_variable(variable), "distribute_strategy", None)
    return isinstance(strategy, (tf.distribute.TPUStrategy, tf.distribute.experimental.TPUStrategy))


def reduction_of(variable: Variable) -> str | None:
    """How the replicas of a mirrored variable add their gradients."""
    strategy = getattr(backing_variable(variable), "distribute_strategy", None)
    if strategy is None or strategy.num_replicas_in_sync == 1:
        return None
    ops = getattr(strategy.extended, "_cross_device_ops", None)
    options = getattr(ops, "_options", None)
    details = [
        getattr(ops, "_num_packs", None),
        *(getattr(options, n, None) for n in ("implementation", "bytes_per_pack")),
    ]
    how = " ".join(map(str, [type(ops).__name__, *(detail for detail in details if detail is not None)]))
    return f"{strategy.num_replicas_in_sync} replicas, {how}"


def accumulates(optimizer: Optimizer) -> bool:
    return vars(optimizer).get("_agg_helper") is not None


def is_accumulating(optimizer: Optimizer) -> bool:
    """Whether Horovod holds gradients of `backward_passes_per_step` that it has yet to apply."""
    helper = vars(optimizer).get("_agg_helper")
    return helper is not None and int(need(helper, "counter")) != 0
