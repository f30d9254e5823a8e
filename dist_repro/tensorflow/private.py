"""Every private attribute of TensorFlow and Keras that we rely on. A missing one is a clear error."""

from __future__ import annotations

import functools
import importlib
import operator
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Callable

import tensorflow as tf

from dist_repro import frameworks
from dist_repro.errors import ReproError
from dist_repro.tensorflow import replicas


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
    with suppress(KeyError):  # it was added on another thread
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


# tf.data and strategies


def graph_of(dataset: Any) -> Any:
    stateful_ops_are_fine = 1
    variant = tf.data.experimental.to_variant(dataset)
    data = tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant, external_state_policy=stateful_ops_are_fine, strip_device_assignment=True
    )
    return tf.compat.v1.GraphDef.FromString(data.numpy())


def iterator_records(iterator: Any) -> list[bytes]:
    """The state of each of its stages."""
    records = tf.raw_ops.SerializeIterator(resource_handle=need(iterator, "_iterator_resource"))
    return [tf.io.serialize_tensor(record).numpy() for record in tf.unstack(records)]


def next_element(iterator: Any) -> list[Any]:
    """A list that will receive the next element that the script reads, unless it does so inside a `tf.function`."""
    seen: list[Any] = []
    read, reference = need(type(iterator), "_next_internal"), weakref.ref(iterator)

    def read_once() -> Any:
        del vars(reference())["_next_internal"]
        element = read(reference())
        if tf.executing_eagerly():
            seen.append(element)
        return element

    iterator._next_internal = read_once
    return seen


def tensor_id(tensor: Any) -> int | None:
    """Of an eager tensor. No later one has the same."""
    return tensor._id if isinstance(tensor, tf.__internal__.EagerTensor) else None


def variables_read_by(dataset: Any) -> Iterator[Any]:
    for function in need(dataset, "_functions")():
        yield from need(function, "function.variables")
    for source in need(dataset, "_inputs")():
        yield from variables_read_by(source)


def undistributed(data: Any) -> tuple[Any, Callable[[Any], Any] | None, bool]:
    """The dataset inside a distributed one, what distributes another alike, and whether that shards it by worker."""
    if isinstance(data, tf.data.Dataset):
        return data, None, False
    strategy, options = need(data, "_strategy"), need(data, "_options")
    if hasattr(data, "_original_dataset"):
        several = replicas.has_several_workers(strategy)
        return data._original_dataset, lambda one: strategy.experimental_distribute_dataset(one, options), several
    dataset, *others = need(data, "_datasets")
    if others:
        raise ReproError("is distributed with a pipeline for each replica. Use InputReplicationMode.PER_WORKER.")
    return dataset, lambda one: strategy.distribute_datasets_from_function(lambda _: one, options), False


def reduction_of(variable: Any) -> str | None:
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


def is_accumulating(optimizer: Any) -> bool:
    """Whether Horovod holds gradients of `backward_passes_per_step` that it has yet to apply."""
    helper = vars(optimizer).get("_agg_helper")
    return helper is not None and int(need(helper, "counter")) != 0


# Keras


def keras_modules() -> list[Any]:
    modules = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return [module for module in modules if hasattr(module, "__version__")]


@functools.cache
def is_keras3(keras: Any) -> bool:
    return bool(keras.__name__ == "keras" and not keras.__version__.startswith("2."))


def keras_of(value: Any) -> Any:
    """The Keras that a layer, optimizer or callback belongs to, or None for any other value."""
    packages = frameworks.packages_of(value)
    return next((keras for keras in keras_modules() if keras.__name__ in packages), None)


def is_layer(value: Any) -> bool:
    keras = keras_of(value)
    return keras is not None and isinstance(value, keras.layers.Layer) and not is_metric(value)


def is_metric(value: Any) -> bool:
    keras = keras_of(value)
    return keras is not None and isinstance(value, keras.metrics.Metric)


def is_optimizer(value: Any) -> bool:
    return keras_of(value) is not None and hasattr(value, "apply_gradients") and not isinstance(value, type)


def is_py_dataset(value: Any) -> bool:
    keras = keras_of(value)
    return keras is not None and isinstance(value, keras.utils.Sequence)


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
def fed_by(model: Any, fetch: Callable[[], Any], spec: Any, prepare: Callable[[Any], Any]) -> Iterator[None]:
    """Have `model.fit` train on what `fetch` returns, after `prepare`, and leave its own iterator alone.

    There is one trace for all batch sizes. Keras 3 would trace for the first size and generalise for the next, the two
    graphs can round differently, and a resume may meet the sizes in another order.
    """
    model.make_train_function()
    stock = need(model, "train_function")
    keras3 = is_keras3(keras_of(model))
    inner = stock if keras3 or model.run_eagerly else need(stock, "python_function")

    def train(batch: Any) -> Any:
        return inner(iter([prepare(batch)]))

    step = train if model.run_eagerly else tf.function(train, input_signature=[spec], autograph=not keras3)
    model.train_function = lambda iterator: step(fetch())
    try:
        yield
    finally:
        model.train_function = stock


def class_weigher(model: Any, class_weight: Any) -> Callable[..., Any]:
    """Keras's function that adds sample weights to `x, y`."""
    keras = keras_of(model)
    if is_keras3(keras):
        make = need(_module("keras.src.trainers.data_adapters.tf_dataset_adapter"), "make_class_weight_map_fn")
    else:
        make = need(_module(f"{keras.__name__}.src.engine.data_adapter"), "_make_class_weight_map_fn")
    weigh: Callable[..., Any] = tf.function(lambda *batch: make(class_weight)(*batch))
    return weigh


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
