"""Traces `tf.random.normal` and the like as stateless ops, whose seeds come from variables that each stream keys.

A stateful op counts its calls inside its kernel, where nothing can read or set the count. Here it counts in one of
`seed_variables`. What it draws never depends on when it was traced, since a resume traces at another step.

Ops without a seed share one counter. An op with a seed has its own, which starts like that of any other with that
seed, so an image and its mask go on drawing alike.
"""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import tensorflow as tf

from dist_repro.job import current
from dist_repro.rng import host_generators, keys
from dist_repro.rng.global_generators import HOST, Library, counters
from dist_repro.tensorflow import private_tracing, seed_variables, stateless_ops
from dist_repro.tensorflow.private_tracing import Function

_HOST_GENERATORS: tuple[Library, ...] = (host_generators.NUMPY, host_generators.PYTHON)
#: The attribute of a function's graph that holds its `_Trace`.
_TRACE = "_dist_repro_trace"
#: The stages that a function's `for batch in dataset` and `dataset.reduce` become. They do not run ahead of it.
_LOOP_BODIES = ("Dataset_scan_scan_body", "reduce_")
#: The name of the node that advances an op's counter.
COUNTING = "op_counter"


class _MadeUp(int):
    """A seed that TensorFlow has given an op: the global one, or the op's number."""


def _host_positions() -> list[bytes]:
    return [library.position(HOST) for library in _HOST_GENERATORS]


class _Trace:
    """One trace of a `tf.function`, with its loops and branches."""

    def __init__(self, name: str, *, in_pipeline: bool) -> None:
        self.name, self.in_pipeline = name, in_pipeline
        self.drew_a_seed = False
        self._positions = _host_positions()
        self._streams: dict[tuple[int, ...], str] = {}
        self._ops: Counter[str] = Counter()

    def _stream_of(self, seed: tuple[int, ...]) -> str:
        """Keras's `backend.random_normal`, for one, draws its seed from NumPy while it is traced.

        Such a seed has another value after a resume, so all that counts is which ops share it.
        """
        if seed not in self._streams:
            self.drew_a_seed |= _host_positions() != self._positions
            self._streams[seed] = f"{self.name} {len(self._streams)}" if self.drew_a_seed else str(seed)
        return self._streams[seed]

    def counter(self, *seeds: int) -> tf.Variable:
        """Return the counter of the next op, given its two seeds."""
        replica, own = private_tracing.replica(), tuple(int(seed) for seed in seeds if not isinstance(seed, _MadeUp))
        stream, place = f"replica {replica}", ""
        if own not in ((), (0, 0)):
            stream += f" seed {self._stream_of(own)}"
            self._ops[stream] += 1
            place = f"{self.name} {self._ops[stream]}"
        # XLA reads only the variables of its own device.
        device = tf.distribute.get_strategy().extended.worker_devices[replica] if tf.distribute.has_strategy() else ""
        return seed_variables.op_counter(stream, place, device)


def _innermost() -> _Trace | None:
    if tf.executing_eagerly():
        return None
    return next(filter(None, (getattr(graph, _TRACE, None) for graph in private_tracing.enclosing_graphs())), None)


def in_pipeline() -> bool:
    """tf.data runs its functions ahead of the steps, so they stay stateful, and `data.graph` seeds them."""
    trace = _innermost()
    return trace is not None and trace.in_pipeline


def _rewritten_trace() -> _Trace | None:
    """The trace in progress, unless its ops stay as they are: in a pipeline, a v1 graph or an exported model."""
    trace = _innermost()
    if trace is None or trace.in_pipeline or private_tracing.is_exporting():
        return None
    return trace if tf.compat.v1.executing_eagerly_outside_functions() else None


@contextmanager
def _tracing(graph: tf.Graph, is_stage: bool) -> Iterator[None]:
    is_loop_body = graph.name.startswith(_LOOP_BODIES) and _innermost() is not None
    trace = _Trace(graph.name, in_pipeline=(is_stage and not is_loop_body) or in_pipeline())
    setattr(graph, _TRACE, trace)
    before = [library.capture(HOST) for library in _HOST_GENERATORS]
    yield
    if trace.drew_a_seed and counters.step >= 0:  # or the step that traces would go on to draw other numbers
        for library, snapshot in zip(_HOST_GENERATORS, before):
            library.restore(snapshot)


def _next_seed(counter: tf.Variable) -> tf.Tensor:
    """Advance a counter, which is the state of a Philox generator, and return what it draws."""
    philox = tf.random.Algorithm.PHILOX.value
    private_tracing.note_use(counter)
    one = tf.constant(1, tf.uint64)
    state = tf.raw_ops.RngReadAndSkip(resource=counter.handle, alg=philox, delta=one, name=COUNTING)
    count, key = tf.split(tf.bitcast(state, tf.uint64), [2, 1])
    return tf.raw_ops.StatelessRandomUniformFullIntV2(shape=[2], key=key, counter=count, alg=philox, dtype=tf.int32)


def _by_name(op: Function, arguments: tuple[object, ...], options: dict[str, object]) -> dict[str, Any]:
    """An op's arguments. None stands for the default."""
    given = inspect.signature(op).bind(*arguments, **options).arguments if arguments else options
    return {name: value for name, value in given.items() if value is not None}


def _as_stateless(op: str, stateless: Callable[..., object], stock: Function, *arguments: Any, **options: Any) -> Any:
    if (trace := _rewritten_trace()) is None:
        return stock(*arguments, **options)
    given = _by_name(stock, arguments, options)
    with tf.name_scope(op):
        counter = trace.counter(given.pop("seed", 0), given.pop("seed2", 0))
        given.pop("name", None)
        return stateless(_next_seed(counter), **given)


def _with_fixed_regions(stock: Function, *arguments: object, **options: object) -> object:
    """Seeded fractional pooling draws the same regions in each call, from the global seed at the time of tracing."""
    if _rewritten_trace() is None or not (given := _by_name(stock, arguments, options)).get("deterministic"):
        return stock(*arguments, **options)
    return stock(**{**given, "seed": keys.integer(keys.key(current().seed, "pooling regions"), 30) + 1})


def _follow_set_seed(seed: object) -> None:
    if tf.executing_eagerly() and seed is not None:
        seed_variables.restart_ops(keys.key("set_seed", str(seed)))


@functools.cache
def install() -> None:
    private_tracing.around_traces(_tracing)
    private_tracing.keep_traces_apart(in_pipeline)
    private_tracing.mark_op_seeds(_MadeUp)
    private_tracing.after_set_seed(_follow_set_seed)
    private_tracing.export_loose_variables(seed_variables.op_counters_among)
    for op, (function, stateless) in stateless_ops.FORMS.items():
        private_tracing.replace_op(op, function, functools.partial(_as_stateless, op, stateless))
    for kind in ("Avg", "Max"):
        function = f"gen_nn_ops.fractional_{kind.lower()}_pool"
        private_tracing.replace_op(f"Fractional{kind}Pool", function, _with_fixed_regions)
