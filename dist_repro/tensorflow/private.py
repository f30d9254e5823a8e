"""Every private attribute of TensorFlow and Keras that we rely on. A missing one is a clear error.

In this package's annotations, `tf.keras` stands for whichever Keras the program uses: 2, 3 or `tf_keras`.
"""

from __future__ import annotations

import functools
import re
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from types import ModuleType
from typing import Any, Callable, Protocol

import tensorflow as tf
from numpy.typing import NDArray

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.errors import ReproError
from dist_repro.frameworks import PrivateNames
from dist_repro.tensorflow import replicas


class Variable(Protocol):
    """A `tf.Variable`, plain or distributed, or Keras 3's variable, which wraps one."""

    trainable: bool


class Generator(Protocol):
    """A `tf.random.Generator`, or Keras 3's `SeedGenerator`."""

    state: Variable


class Optimizer(Protocol):
    """An optimizer of Keras 3 or of Keras 2, where the legacy ones have a base class of their own."""

    variables: list[Variable] | Callable[[], list[Variable]]


def _unsupported(name: str) -> ReproError:
    versions = ", ".join(f"{keras.__name__} {keras.__version__}" for keras in keras_modules())
    return ReproError(
        f"dist_repro needs {name}, which TensorFlow {tf.__version__} ({versions}) does not have. Upgrade "
        "dist_repro, or use a tested pair: TensorFlow 2.15 with Keras 2, or 2.21 with Keras 3."
    )


_names = PrivateNames(_unsupported)
need, _module = _names.need, functools.cache(_names.module)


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


def eager_mode() -> AbstractContextManager[None]:
    mode: AbstractContextManager[None] = need(_module("tensorflow.python.eager.context"), "eager_mode")()
    return mode


def run_on_host(op: Callable[[tf.Tensor], object], value: NDArray[Any]) -> object:
    """Run an op without starting the runtime, so that the script can still choose its devices."""
    if started():
        with eager_mode(), tf.device("CPU:0"):
            return op(tf.constant(value))
    # The first session of a process makes the threads that ops share, so it needs the runtime's count.
    within = tf.config.threading.get_intra_op_parallelism_threads()
    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": 0}, intra_op_parallelism_threads=within, inter_op_parallelism_threads=-1
    )
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        given = tf.compat.v1.placeholder(value.dtype)
        return session.run(op(given), {given: value})


def eager_seeds() -> tuple[int | None, Any]:
    """The global seed, and the `random.Random` from which each eager op takes a seed of its own."""
    context = _context()
    return need(context, "_seed"), getattr(context, "_rng", None)


def set_eager_seeds(seed: int | None, op_seeds: object) -> None:
    """`tf.random.set_seed`, without the dropping of all kernels that costs a traced step up to a second."""
    context = _context()
    context._seed, context._rng = seed, op_seeds


def drop_kernels() -> None:
    """A cached random kernel counts its calls, so a pair of seeds that comes again draws other numbers."""
    need(_context(), "clear_kernel_cache")()


def direct_call(concrete: tf.types.experimental.ConcreteFunction) -> Callable[[bytes], None]:
    """Return a quick way to call a traced function of one value and no result. It skips the public call's checks.

    TensorFlow hands a function to its thread pool, but runs an op in the calling thread. So on a CPU the call is an op.
    """
    op, captured, context = concrete.name, list(concrete.captured_inputs), _context()
    options: tuple[object, ...] | None = None
    concrete.add_to_graph()  # registers it with the eager runtime
    execute = need(_module("tensorflow.python.eager.execute"), "quick_execute")
    if all(one.device.endswith("CPU:0") for one in captured):
        types = [one.dtype.as_datatype_enum for one in concrete.inputs]
        op, options = b"StatefulPartitionedCall", ("Tin", types, "Tout", [], "f", concrete.name)

    def call(value: bytes, keep_alive: object = concrete) -> None:
        execute(op, 0, [tf.__internal__.EagerTensor(value, context.device_name), *captured], options, context)

    return call


def direct_read(variable: tf.Variable) -> Callable[[], list[tf.Tensor]]:
    """Return a quick way to read a plain variable. The public one takes several times as long."""
    execute, handle = need(_module("tensorflow.python.pywrap_tfe"), "TFE_Py_Execute"), variable.handle
    dtype = ("dtype", variable.dtype.as_datatype_enum)
    return functools.partial(execute, need(_context(), "_handle"), handle.device, b"ReadVariableOp", [handle], dtype, 1)


def function_names() -> set[str]:
    return set(need(_context(), "list_function_names")()) if started() else set()


def function_definition(name: str) -> Any:
    return need(_context(), "get_function_def")(name)


@functools.cache
def is_stateful(op: str) -> bool:
    definition = need(_module("tensorflow.python.framework.op_def_registry"), "get")(op)
    return definition is None or bool(definition.is_stateful)


def watch_calls(callback: Callable[..., None], *, on: bool) -> None:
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


def global_generator() -> tf.random.Generator | None:
    """None if there is none yet. The public getter would make one, or raise."""
    return need(_module("tensorflow.python.ops.stateful_random_ops"), "global_generator")


# tf.data and strategies


def plain_variable(value: tf.Tensor, *, trainable: bool = False) -> tf.Variable:
    """One on the current device, which no strategy's scope distributes."""
    return need(_module("tensorflow.python.ops.resource_variable_ops"), "ResourceVariable")(value, trainable=trainable)


def is_plain_variable(value: object) -> bool:
    """Whether it has a value of its own, and is neither a wrapper nor part of a graph."""
    plain = need(_module("tensorflow.python.ops.resource_variable_ops"), "BaseResourceVariable")
    is_own = type(value).__name__ != "_UnreadVariable" and issubclass(type(value), plain)
    return is_own and isinstance(vars(value).get("_handle"), tf.__internal__.EagerTensor)


def wrap_dataset_ops(wrap: Callable[[Any], object]) -> None:
    """Replace each function by which tf.data makes a stage."""
    for family in ("gen_dataset_ops", "gen_experimental_dataset_ops"):
        module = _module(f"tensorflow.python.ops.{family}")
        for name, op in list(vars(module).items()):
            if re.fullmatch(r"[a-z]\w*_dataset(_v\d)?", name):
                setattr(module, name, wrap(op))


def graph_of(variant: tf.Tensor) -> tf.compat.v1.GraphDef:
    """Of the tensor that stands for a dataset."""
    stateful_ops_are_fine = 1
    data = tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant, external_state_policy=stateful_ops_are_fine, strip_device_assignment=True
    )
    return tf.compat.v1.GraphDef.FromString(data.numpy())


def iterator_handle(iterator: tf.data.Iterator) -> tf.Tensor:
    return need(iterator, "_iterator_resource")


def iterator_records(iterator: tf.data.Iterator) -> list[bytes]:
    """The state of each of its stages."""
    records = tf.raw_ops.SerializeIterator(resource_handle=iterator_handle(iterator))
    return [tf.io.serialize_tensor(record).numpy() for record in tf.unstack(records)]


def next_element(iterator: tf.data.Iterator) -> list[object]:
    """A list that will receive the next element that the script reads, unless it does so inside a `tf.function`."""
    seen: list[object] = []
    read, reference = need(type(iterator), "_next_internal"), weakref.ref(iterator)

    def read_once() -> object:
        del vars(reference())["_next_internal"]
        element = read(reference())
        if tf.executing_eagerly():
            seen.append(element)
        return element

    iterator._next_internal = read_once
    return seen


def tensor_id(tensor: tf.Tensor) -> int | None:
    """Of an eager tensor. No later one has the same."""
    return tensor._id if isinstance(tensor, tf.__internal__.EagerTensor) else None


def variables_read_by(dataset: tf.data.Dataset) -> Iterator[tf.Variable]:
    for function in need(dataset, "_functions")():
        yield from need(function, "function.variables")
    for source in need(dataset, "_inputs")():
        yield from variables_read_by(source)


def inputs_of(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    return list(need(stage, "_inputs")())


def stages_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for source in inputs_of(dataset):
        yield from stages_of(source)


def kind_of_stage(stage: tf.data.Dataset) -> str:
    """Such as "Shuffle"."""
    return type(stage).__name__.lstrip("_").partition("Dataset")[0]


def reshuffles(stage: tf.data.Dataset) -> bool:
    """Whether each pass over this one stage draws anew."""
    return any(vars(stage).get(name) for name in ("_reshuffle_each_iteration", "_rerandomize"))


def seeds_of(stage: tf.data.Dataset) -> str:
    """Those of this one stage and of the ops in its functions. Empty if it does not draw."""
    own = [int(vars(stage)[name]) for name in ("_seed", "_seed2") if "_seed2" in vars(stage)]
    ops = (op for op in _ops_of(stage) if any(one.name == "seed2" for one in op.op_def.attr))
    return " ".join(map(str, [*own, *(op.get_attr(name) for op in ops for name in ("seed", "seed2"))]))


def _ops_of(stage: tf.data.Dataset) -> Iterator[tf.Operation]:
    with suppress(AttributeError):  # a stage may announce itself before it has its functions
        for function in need(stage, "_functions")():
            yield from need(function, "function.graph").get_operations()


def has_stateful_function(stage: tf.data.Dataset) -> bool:
    """Whether a function of this one stage draws, runs Python or reads a variable."""
    return any(need(op, "_is_stateful") for op in _ops_of(stage))


def undistributed(
    data: tf.data.Dataset | tf.distribute.DistributedDataset,
) -> tuple[tf.data.Dataset, Callable[[tf.data.Dataset], tf.distribute.DistributedDataset] | None, bool]:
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


def distributed_values(kind: str, values: Sequence[object]) -> object:
    """A `PerReplica` or a `Mirrored`."""
    return need(_module("tensorflow.python.distribute.values"), kind)(values)


def options_of(stage: tf.data.Dataset) -> list[object]:
    """The tensors and plain values that one stage was made from."""
    held = (one for value in vars(stage).values() for one in (value if isinstance(value, (list, tuple)) else [value]))
    return [one for one in held if isinstance(one, (tf.__internal__.EagerTensor, int, float))]


def traces_of(stage: tf.data.Dataset) -> list[Any]:
    return [need(function, "function") for function in need(stage, "_functions")()]


def averages_of(average: tf.train.ExponentialMovingAverage) -> dict[object, tf.Variable]:
    held: dict[object, tf.Variable] = need(average, "_averages")
    return held


def tensors_in(array: tf.TensorArray) -> object:
    """None for one that was made in a graph."""
    return getattr(need(array, "_implementation"), "_tensor_array", None)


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


# Keras


def keras_modules() -> list[ModuleType]:
    return [
        module for module in map(sys.modules.get, ("keras", "tf_keras")) if module and hasattr(module, "__version__")
    ]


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
        return need(_module("keras.src.random.seed_generator"), "global_seed_generator")()
    return need(_module("keras.src.backend.common.global_state"), "get_global_attribute")("global_seed_generator")


def global_policy(keras: ModuleType) -> str:
    """Keras 3's public getter would fix it, so that a later `set_floatx` had no effect."""
    if not is_keras3(keras):
        return str(keras.mixed_precision.global_policy().name)
    policy = need(_module("keras.src.backend.common.global_state"), "get_global_attribute")("dtype_policy")
    return str(policy.name if policy else keras.backend.floatx())


def forget_keras2_seed() -> None:
    """After `set_random_seed`, Keras 2 seeds new layers from a hidden generator instead of from `random`."""
    for keras in keras_modules():
        if not is_keras3(keras):
            need(_module(f"{keras.__name__}.src.backend"), "_SEED_GENERATOR").generator = None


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
        make = need(_module("keras.src.trainers.data_adapters.tf_dataset_adapter"), "make_class_weight_map_fn")
    else:
        make = need(_module(f"{keras.__name__}.src.engine.data_adapter"), "_make_class_weight_map_fn")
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
