"""The private attributes of TensorFlow by which we follow the tracing and the calls of a `tf.function`."""

from __future__ import annotations

import functools
import importlib
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from dist_repro import objects
from dist_repro.tensorflow.private import need

Function = Callable[..., Any]
CallListener = Callable[[str, Sequence[object]], None]
IteratorListener = Callable[[Any, tf.data.Dataset, str], None]


@functools.cache
def _find(path: str) -> Any:
    """Return what a path such as "eager.context:Context" names under `tensorflow.python`."""
    module, _, name = path.partition(":")
    try:
        found = importlib.import_module(f"tensorflow.python.{module}")
    except ImportError:
        found = need(tf, f"python.{module}")
    return need(found, name) if name else found


def _replace(owner: object, name: str, new: Function) -> None:
    """Put `new` in a function's place. Its first argument is that function."""
    stock = need(owner, name)

    @functools.wraps(stock)
    def call(*arguments: object, **options: object) -> object:
        return new(stock, *arguments, **options)

    setattr(owner, name, call)


def replace_op(op: str, function: str, new: Function) -> None:
    """Replace an op under both its names: `tf.raw_ops.OP`, and the "module.function" that TensorFlow itself calls."""
    module, _, name = function.partition(".")
    _replace(_find(f"ops.{module}"), name, new)
    _replace(tf.raw_ops, op, new)


def around_traces(block: Callable[[tf.Graph, bool], AbstractContextManager[None]]) -> None:
    """Trace each function in `block(graph, is_stage)`. A stage is a function of a tf.data pipeline."""

    def trace(stock: Function, function_type: object, types: object, graph: tf.Graph, options: object) -> object:
        with block(graph, bool((need(options, "attributes") or {}).get("_tf_data_function"))):
            return stock(function_type, types, graph, options)

    _replace(_find("eager.polymorphic_function.tracing_compilation"), "_create_concrete_function", trace)


def after_traces(callback: Callable[[Any, object], None]) -> None:
    """The callback gets each concrete function as it is made, and the Python function that it is made of."""

    def trace(stock: Function, *arguments: object) -> object:
        callback(made := stock(*arguments), need(arguments[-1], "python_function"))
        return made

    _replace(_find("eager.polymorphic_function.tracing_compilation"), "_create_concrete_function", trace)


def wrap_py_functions(wrap: Callable[[Function], Function]) -> None:
    """Pass the function of each `tf.py_function` and `tf.numpy_function` through `wrap`."""

    def make(stock: Function, func: Function, *arguments: object, **options: object) -> object:
        return stock(wrap(func) if callable(func) else func, *arguments, **options)

    _replace(_find("ops.script_ops"), "_internal_py_func", make)


def run_untraced_if(is_untraced: Callable[[], bool]) -> None:
    """Where this is true, a `tf.function` runs as plain Python."""
    cls = _find("eager.polymorphic_function.polymorphic_function:Function")
    stock = need(cls, "_run_functions_eagerly.fget")
    cls._run_functions_eagerly = property(lambda function: stock(function) or is_untraced())


class Traced(NamedTuple):
    """A `tf.function`. Its cache has its traces, and each of those is for one scope."""

    python_function: Function
    cache: Any
    scope: object
    #: An object that lives as long as the function.
    token: object


def around_generalising_lookups(callback: Callable[[Function, Any, Traced], object]) -> None:
    """A function with `reduce_retracing` gets its trace from `callback(find, arguments, function)`."""

    def look_up(stock: Function, arguments: object, keywords: object, options: Any) -> object:
        if not options.reduce_retracing or options.input_signature is not None or options.function_cache is None:
            return stock(arguments, keywords, options)
        function = Traced(
            options.python_function, options.function_cache, options.scope_type, options.function_captures
        )
        return callback(lambda both: stock(*both, options), (arguments, keywords), function)

    _replace(_find("eager.polymorphic_function.tracing_compilation"), "_maybe_define_function", look_up)


def with_shapes(spec: Any, change: Callable[[list[int | None]], object]) -> Any:
    """A type spec of any kind, with each shape in it passed through `change`."""

    def changed(part: Any) -> object:
        if isinstance(part, tf.TensorShape):
            return part if part.rank is None else tf.TensorShape(change(part.as_list()))
        return with_shapes(part, change) if isinstance(part, tf.TypeSpec) else part

    return need(spec, "_deserialize")(tf.nest.map_structure(changed, need(spec, "_serialize")()))


def keep_traces_apart(is_apart: Callable[[], bool]) -> None:
    """A function that is called both where this is true and where it is not gets a trace for each."""

    def make(stock: Function, *arguments: object) -> object:
        found = stock(*arguments)
        return found._replace(context=(found.context, "apart")) if is_apart() else found

    _replace(_find("eager.polymorphic_function.function_context"), "make_function_context", make)


def enclosing_graphs() -> Iterator[tf.Graph]:
    """Yield the graph that is being traced and those around it, innermost first."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        yield graph
        graph = need(graph, "outer_graph")


def is_exporting() -> bool:
    """Whether a SavedModel is being written."""
    return bool(_find("saved_model.save_context:in_save_context")())


def export_loose_variables(choose: Callable[[list[tf.Variable]], Mapping[str, tf.Variable]]) -> None:
    """A SavedModel refuses a function that reads a variable which no object holds. Let its root hold those chosen."""

    def set_signature(stock: Function, view: object, *arguments: object) -> None:
        stock(view, *arguments)
        held, _ = need(view, "_breadth_first_traversal")()
        traced = _find("eager.polymorphic_function.concrete_function:ConcreteFunction")
        read = [variable for function in held if isinstance(function, traced) for variable in function.variables]
        need(view, "_children_cache")[need(view, "root")].update(choose(read))

    _replace(_find("saved_model.save:_AugmentedGraphView"), "set_signature", set_signature)


def mark_op_seeds(mark: Callable[[int], int]) -> None:
    """Of a traced op's two seeds, pass those that the script did not give it through `mark`."""

    def get_seed(stock: Function, op_seed: object) -> object:
        seed, own = stock(op_seed)
        if seed is None or tf.executing_eagerly():
            return seed, own
        return mark(seed), mark(own) if op_seed is None else own

    _replace(_find("framework.random_seed"), "get_seed", get_seed)


def after_set_seed(callback: Callable[[object], None]) -> None:
    def set_seed(stock: Function, context: object, seed: object) -> None:
        stock(context, seed)
        callback(seed)

    _replace(_find("eager.context:Context"), "_set_global_seed", set_seed)


@functools.cache
def _call_listeners() -> list[CallListener]:
    """Every step makes such a call, so it is replaced only once."""
    listeners: list[CallListener] = []

    def call(stock: Function, context: object, name: str | bytes, inputs: Any, *arguments: object) -> object:
        text = tf.compat.as_str(name)
        for listener in reversed(listeners):
            listener(text, inputs)
        return stock(context, name, inputs, *arguments)

    _replace(_find("eager.context:Context"), "call_function", call)
    return listeners


def before_calls(callback: CallListener) -> None:
    """The callback gets the name and the inputs of each traced function that Python is about to run."""
    _call_listeners().append(callback)


def before_uses(callback: Callable[[Any], None]) -> None:
    """The callback gets each concrete function as it is called, also under a tape and while another is traced."""

    def call(stock: Function, trace: object, *arguments: object, **options: object) -> object:
        callback(trace)
        return stock(trace, *arguments, **options)

    _replace(_find("eager.polymorphic_function.concrete_function:ConcreteFunction"), "_call_flat", call)


def follow_datasets(made: Callable[[tf.data.Dataset], None], read: Callable[[tf.data.Dataset], None]) -> None:
    """Call `made` for each new stage, and `read` before one is read without an iterator."""

    def make(stock: Function, stage: tf.data.Dataset, *arguments: object, **options: object) -> None:
        stock(stage, *arguments, **options)
        made(stage)

    def take(stock: Function, dataset: tf.data.Dataset, *arguments: object, **options: object) -> object:
        read(dataset)
        return stock(dataset, *arguments, **options)

    _replace(tf.data.Dataset, "__init__", make)
    _replace(tf.data.Dataset, "reduce", take)
    _replace(tf.data.Dataset, "get_single_element", take)


@functools.cache
def _iterator_listeners() -> list[IteratorListener]:
    """They share one look at the stack."""
    listeners: list[IteratorListener] = []

    def create(stock: Function, iterator: object, dataset: tf.data.Dataset) -> None:
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
        packages = (objects.package_of(module) for module in modules if module != __name__)
        maker = next((package for package in packages if package != "tensorflow"), "")
        for listener in reversed(listeners):
            listener(iterator, dataset, maker)
        stock(iterator, dataset)

    _replace(_find("data.ops.iterator_ops:OwnedIterator"), "_create_iterator", create)
    return listeners


def before_iterators(callback: IteratorListener) -> None:
    """The callback gets each new iterator, its dataset and the package that asks for it."""
    _iterator_listeners().append(callback)


def before_reads(callback: Callable[[Any], None]) -> None:
    """The callback gets an iterator as it is read eagerly."""

    def take(stock: Function, iterator: object) -> object:
        callback(iterator)
        return stock(iterator)

    for name in ("_next_internal", "get_next_as_optional"):
        _replace(_find("data.ops.iterator_ops:OwnedIterator"), name, take)


def after_passes(callback: Callable[[Any], None]) -> None:
    """The callback gets an iterator that an eager read has found at its end."""

    def take(stock: Function, iterator: object) -> object:
        try:
            return stock(iterator)
        except tf.errors.OutOfRangeError:
            callback(iterator)
            raise

    _replace(_find("data.ops.iterator_ops:OwnedIterator"), "_next_internal", take)


def note_use(variable: tf.Variable) -> None:
    """List a variable among those of the function that is being traced, which reaches it by its handle."""
    _find("ops.resource_variable_ops:variable_accessed")(variable)


def replica() -> int:
    """The index of the replica that is being traced, among this process's."""
    return int(getattr(tf.distribute.get_replica_context(), "_replica_id", None) or 0)
