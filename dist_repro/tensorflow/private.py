"""The private attributes of TensorFlow's runtime that we rely on. A missing one is a clear error.

The other `private_*` modules have those of tf.data, of Keras and of tracing.
In this package's annotations, `tf.keras` stands for whichever Keras the program uses: 2, 3 or `tf_keras`.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from types import ModuleType
from typing import Any, Callable, Protocol

import tensorflow as tf
from numpy.typing import NDArray

from dist_repro.errors import ReproError
from dist_repro.frameworks import PrivateNames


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
need, module = _names.need, functools.cache(_names.module)


#: The attributes that `tf.random.Generator.__init__` sets.
GENERATOR_FIELDS = ("_state_var", "_alg", "_distribution_strategy")


def _context() -> Any:
    return need(module("tensorflow.python.eager.context"), "context")()


def started() -> bool:
    """Whether an op has run. From then on, threads and visible devices are fixed."""
    return bool(need(_context(), "_initialized"))


def has_collective_server() -> bool:
    return need(_context(), "_collective_ops_server_def") is not None


def eager_mode() -> AbstractContextManager[None]:
    mode: AbstractContextManager[None] = need(module("tensorflow.python.eager.context"), "eager_mode")()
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
    execute = need(module("tensorflow.python.eager.execute"), "quick_execute")
    if all(one.device.endswith("CPU:0") for one in captured):
        types = [one.dtype.as_datatype_enum for one in concrete.inputs]
        op, options = b"StatefulPartitionedCall", ("Tin", types, "Tout", [], "f", concrete.name)

    def call(value: bytes, keep_alive: object = concrete) -> None:
        execute(op, 0, [tf.__internal__.EagerTensor(value, context.device_name), *captured], options, context)

    return call


def direct_read(variable: tf.Variable) -> Callable[[], list[tf.Tensor]]:
    """Return a quick way to read a plain variable. The public one takes several times as long."""
    execute, handle = need(module("tensorflow.python.pywrap_tfe"), "TFE_Py_Execute"), variable.handle
    dtype = ("dtype", variable.dtype.as_datatype_enum)
    return functools.partial(execute, need(_context(), "_handle"), handle.device, b"ReadVariableOp", [handle], dtype, 1)


def function_names() -> set[str]:
    return set(need(_context(), "list_function_names")()) if started() else set()


def function_definition(name: str) -> Any:
    return need(_context(), "get_function_def")(name)


@functools.cache
def is_stateful(op: str) -> bool:
    definition = need(module("tensorflow.python.framework.op_def_registry"), "get")(op)
    return definition is None or bool(definition.is_stateful)


def watch_calls(callback: Callable[..., None], *, on: bool) -> None:
    """The callback gets the name of each eager op and traced function that runs on this thread."""
    callbacks = module("tensorflow.python.framework.op_callbacks")
    with suppress(KeyError):  # it was added on another thread
        need(callbacks, "add_op_callback" if on else "remove_op_callback")(callback)


def op_determinism() -> bool:
    return bool(need(module("tensorflow.python.framework.config"), "is_op_determinism_enabled")())


def disable_op_determinism() -> None:
    need(module("tensorflow.python.framework.config"), "disable_op_determinism")()


def onednn() -> bool:
    return bool(need(module("tensorflow.python.util._pywrap_util_port"), "IsMklEnabled")())


def global_generator() -> tf.random.Generator | None:
    """None if there is none yet. The public getter would make one, or raise."""
    return need(module("tensorflow.python.ops.stateful_random_ops"), "global_generator")


def plain_variable(value: tf.Tensor, *, trainable: bool = False) -> tf.Variable:
    """One on the current device, which no strategy's scope distributes."""
    return need(module("tensorflow.python.ops.resource_variable_ops"), "ResourceVariable")(value, trainable=trainable)


def is_plain_variable(value: object) -> bool:
    """Whether it has a value of its own, and is neither a wrapper nor part of a graph."""
    plain = need(module("tensorflow.python.ops.resource_variable_ops"), "BaseResourceVariable")
    is_own = type(value).__name__ != "_UnreadVariable" and issubclass(type(value), plain)
    return is_own and isinstance(vars(value).get("_handle"), tf.__internal__.EagerTensor)


def tensor_id(tensor: tf.Tensor) -> int | None:
    """Of an eager tensor. No later one has the same."""
    return tensor._id if isinstance(tensor, tf.__internal__.EagerTensor) else None


def distributed_values(kind: str, values: Sequence[object]) -> object:
    """A `PerReplica` or a `Mirrored`."""
    return need(module("tensorflow.python.distribute.values"), kind)(values)


def averages_of(average: tf.train.ExponentialMovingAverage) -> dict[object, tf.Variable]:
    held: dict[object, tf.Variable] = need(average, "_averages")
    return held


def tensors_in(array: tf.TensorArray) -> object:
    """None for one that was made in a graph."""
    return getattr(need(array, "_implementation"), "_tensor_array", None)


def keras_modules() -> list[ModuleType]:
    return [one for one in map(sys.modules.get, ("keras", "tf_keras")) if one and hasattr(one, "__version__")]
