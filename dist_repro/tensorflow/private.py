"""Every private attribute of TensorFlow and Keras that we rely on. A missing one is a clear error."""

from __future__ import annotations

import functools
import importlib
import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Callable

import tensorflow as tf

from dist_repro.errors import ReproError


def _unsupported(name: str) -> ReproError:
    versions = ", ".join(f"{keras.__name__} {keras.__version__}" for keras in keras_modules())
    return ReproError(
        f"dist_repro needs {name}, which TensorFlow {tf.__version__} ({versions}) does not have. Upgrade "
        "dist_repro, or use a tested pair: TensorFlow 2.15 with Keras 2, or 2.21 with Keras 3."
    )


def need(owner: Any, path: str) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError:
        raise _unsupported(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}") from None


@functools.cache
def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise _unsupported(name) from None


#: The attributes that `tf.random.Generator.__init__` sets.
GENERATOR_FIELDS = ("_state_var", "_alg", "_distribution_strategy")

# TensorFlow's runtime


def _context() -> Any:
    return need(_module("tensorflow.python.eager.context"), "context")()


def started() -> bool:
    """Whether an op has run. From then on, threads and visible devices are fixed."""
    return bool(need(_context(), "_initialized"))


def has_collective_server() -> bool:
    return need(_context(), "_collective_ops_server_def") is not None


def eager_mode() -> Any:
    return need(_module("tensorflow.python.eager.context"), "eager_mode")()


def eager_seeds() -> tuple[int | None, Any]:
    """The global seed, and the `random.Random` from which each eager op takes a seed of its own."""
    context = _context()
    return need(context, "_seed"), getattr(context, "_rng", None)


def set_eager_seeds(seed: int | None, op_seeds: Any) -> None:
    """`tf.random.set_seed`, without the dropping of all kernels that costs a traced step up to a second."""
    context = _context()
    context._seed, context._rng = seed, op_seeds


def drop_kernels() -> None:
    """A cached random kernel counts its calls, so a pair of seeds that comes again draws other numbers."""
    need(_context(), "clear_kernel_cache")()


def direct_call(concrete: Any) -> Callable[[Any], None]:
    """Calls a traced function of one value and no result, without the public call's checks and conversions."""
    name, captured, context = concrete.name, list(concrete.captured_inputs), _context()
    concrete.add_to_graph()  # registers it with the eager runtime
    execute = need(_module("tensorflow.python.eager.execute"), "quick_execute")

    def call(value: Any, keep_alive: Any = concrete) -> None:
        execute(name, 0, [tf.__internal__.EagerTensor(value, context.device_name), *captured], None, context)

    return call


def function_names() -> set[str]:
    return set(need(_context(), "list_function_names")()) if started() else set()


def function_def(name: str) -> Any:
    return need(_context(), "get_function_def")(name)


def watch_calls(callback: Any, *, on: bool) -> None:
    """The callback gets the name of each eager op and traced function that runs on this thread."""
    callbacks = _module("tensorflow.python.framework.op_callbacks")
    need(callbacks, "add_op_callback" if on else "remove_op_callback")(callback)


def op_determinism() -> bool:
    return bool(need(_module("tensorflow.python.framework.config"), "is_op_determinism_enabled")())


def disable_op_determinism() -> None:
    need(_module("tensorflow.python.framework.config"), "disable_op_determinism")()


def onednn() -> bool:
    return bool(need(_module("tensorflow.python.util._pywrap_util_port"), "IsMklEnabled")())


def global_generator() -> Any:
    """None if there is none yet. The public getter would make one, or raise."""
    return need(_module("tensorflow.python.ops.stateful_random_ops"), "global_generator")


# Keras


def keras_modules() -> list[Any]:
    modules = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return [module for module in modules if hasattr(module, "__version__")]


@functools.cache
def is_keras3(keras: Any) -> bool:
    return bool(keras.__name__ == "keras" and not keras.__version__.startswith("2."))


def keras_of(value: Any) -> Any:
    """The Keras that a layer, optimizer or callback belongs to, or None for any other value."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return next((keras for keras in keras_modules() if keras.__name__ in packages), None)


def is_layer(value: Any) -> bool:
    keras = keras_of(value)
    return keras is not None and isinstance(value, keras.layers.Layer) and not is_metric(value)


def is_metric(value: Any) -> bool:
    keras = keras_of(value)
    return keras is not None and isinstance(value, keras.metrics.Metric)


def is_optimizer(value: Any) -> bool:
    return keras_of(value) is not None and hasattr(value, "apply_gradients")


def is_seed_generator(value: Any) -> bool:
    keras = keras_of(value)
    return keras is not None and is_keras3(keras) and isinstance(value, keras.random.SeedGenerator)


def _keras3_on_tensorflow() -> Any:
    keras = sys.modules.get("keras")
    usable = hasattr(keras, "__version__") and is_keras3(keras) and need(keras, "backend.backend")() == "tensorflow"
    return keras if usable else None


def keras_global_seeds(*, create: bool) -> Any:
    """Keras 3's generator for `keras.random.*` calls that pass no seed, or None."""
    if _keras3_on_tensorflow() is None:
        return None
    if create:
        return need(_module("keras.src.random.seed_generator"), "global_seed_generator")()
    return need(_module("keras.src.backend.common.global_state"), "get_global_attribute")("global_seed_generator")


def forget_keras2_seed() -> None:
    """After `set_random_seed`, Keras 2 seeds new layers from a hidden generator instead of from `random`."""
    for keras in keras_modules():
        if not is_keras3(keras):
            need(_module(f"{keras.__name__}.src.backend"), "_SEED_GENERATOR").generator = None


def is_built(layer: Any) -> bool:
    """A model that only holds built layers and has its own `train_step`, such as a GAN, is never called."""
    try:
        return bool(layer.built or layer.weights)
    except ValueError:  # Keras 2, for an unbuilt model
        return False


def layers_of(layer: Any) -> list[Any]:
    return list(need(layer, "_flatten_layers")())  # `submodules` raises on an LSTM in Keras 2


def weights_of(model: Any) -> list[Any]:
    """In the order that they have while no layer is frozen. Keras 2 lists a block's trainable weights first, so
    there `weights` changes its order with `trainable`."""
    layers = [] if is_keras3(keras_of(model)) else layers_of(model)
    frozen = [layer for layer in layers if not need(layer, "_trainable")]
    try:
        for layer in frozen:
            vars(layer)["_trainable"] = True
        return list(model.weights)
    finally:
        for layer in frozen:
            vars(layer)["_trainable"] = False


def layer_generators(layer: Any) -> Iterator[Any]:
    """The generators that one layer holds. No Keras format saves them."""
    yield from (value for value in vars(layer).values() if isinstance(value, tf.random.Generator))
    if is_keras3(keras_of(layer)):
        yield from need(layer, "_seed_generators")
    elif hasattr(layer, "_random_generator"):
        need(layer, "_random_generator._maybe_init")()
        if (generator := need(layer, "_random_generator._generator")) is not None:
            yield generator


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)  # under a LossScaleOptimizer


def _is_legacy(optimizer: Any) -> bool:
    return hasattr(_inner(optimizer), "_create_all_weights")


def optimizer_variables(optimizer: Any) -> list[Any]:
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


def backing_variable(variable: Any) -> Any:
    """The TensorFlow variable inside Keras 3's, or inside Keras 2's wrapper for mixed precision."""
    if not isinstance(variable, tf.Variable):
        variable = need(variable, "_value")
    return getattr(variable, "_variable", variable)


def variable_key(variable: Any) -> Any:
    """What an optimizer knows a model's variable by."""
    if not isinstance(variable, tf.Variable):
        return id(variable)
    return need(variable, "_unique_id")


def optimized_keys(optimizer: Any) -> list[Any]:
    """The keys of the variables that an optimizer has built slots for, in its order."""
    if is_keras3(keras_of(optimizer)):
        return [variable_key(variable) for variable in need(optimizer, "_trainable_variables")]
    inner = _inner(optimizer)
    return list(need(inner, "_slots") if _is_legacy(optimizer) else getattr(inner, "_index_dict", ()))


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    if not is_keras3(keras_of(optimizer)):
        optimizer = _inner(optimizer)
    strategy = getattr(optimizer, "_distribution_strategy", None)
    with nullcontext() if strategy is None or tf.distribute.has_strategy() else strategy.scope():
        need(optimizer, "_create_all_weights" if _is_legacy(optimizer) else "build")(variables)


def counts_in_python(optimizer: Any) -> bool:
    """Keras 2's Nadam has a counter that advances while tracing, so its updates depend on when that was."""
    classes = type(_inner(optimizer)).__mro__
    return (
        not is_keras3(keras_of(optimizer)) and not _is_legacy(optimizer) and any(c.__name__ == "Nadam" for c in classes)
    )


@contextmanager
def one_trace_for_all_batch_sizes(model: Any) -> Iterator[None]:
    """Keras 3 traces for the first batch size it meets and generalises for the next, and the two graphs can
    round differently. A resume may meet the sizes in another order, so fetch inside the graph, as Keras 2 does."""
    if not is_keras3(keras_of(model)) or model.run_eagerly:
        yield
        return
    model.make_train_function()
    stock = need(model, "train_function")
    model.train_function = tf.function(lambda iterator: stock([next(iterator)]), autograph=False)
    try:
        yield
    finally:
        model.train_function = stock


def steps_per_execution(model: Any) -> int:
    count = model.steps_per_execution  # a variable in Keras 2
    return int(count.numpy() if hasattr(count, "numpy") else count)


def choose_monitor_op(callback: Any) -> None:
    """Keras 3 does this at a callback's first epoch end, and flips the sign of `min_delta` as it does."""
    if getattr(callback, "monitor_op", False) is None:
        need(callback, "_set_monitor_op")()


def dispatch_in_order(callback_list: Any) -> None:
    """Keras 3 may hand batch callbacks to threads, where a save would see them half done."""
    callback_list._async_train = False
