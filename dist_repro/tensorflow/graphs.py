"""Finds randomness in a step that a resume could not restore. `traced_ops` leaves little of it."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from dist_repro.errors import ReproError, warn
from dist_repro.process import steps
from dist_repro.process.steps import Observer, Step
from dist_repro.rng.global_generators import counters
from dist_repro.startup import determinism
from dist_repro.tensorflow import private, private_tracing, traced_ops

#: Ops that keep a counter inside their kernel, or a seed from the step at which they were traced.
_STATEFUL = re.compile(
    r"Random(Uniform|UniformInt|StandardNormal|Shuffle|Gamma|Poisson|PoissonV2|Crop)|(Parameterized)?TruncatedNormal"
    r"|Multinomial|SampleDistortedBoundingBox(V2)?|\w*(Uniform|Unigram)CandidateSampler|RandomShuffleQueue(V2)?"
    r"|(Shuffle|ShuffleAndRepeat|GlobalShuffle|Random|Sampling)Dataset(V\d)?"
)
#: Those that have run since the last step.
_between_steps: set[str] = set()
#: How often Python has called a traced function that draws, since a stream was keyed.
drawing_calls = 0


def _is_stateful(node: tf.compat.v1.NodeDef) -> bool:
    if node.op in ("FractionalAvgPool", "FractionalMaxPool"):
        return "deterministic" not in node.attr or not node.attr["deterministic"].b
    if node.op in ("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"):
        return "dropout" in node.attr and bool(node.attr["dropout"].f)
    return bool(_STATEFUL.fullmatch(node.op))


def stateful_random_ops(nodes: Iterable[tf.compat.v1.NodeDef]) -> set[str]:
    return {f"{node.op} ({node.name})" for node in nodes if _is_stateful(node)}


def callees(nodes: Iterable[tf.compat.v1.NodeDef]) -> Iterator[str]:
    for node in nodes:
        for attribute in map(node.attr.get, sorted(node.attr)):  # a map of protobuf has no fixed order
            yield from filter(None, (function.name for function in (attribute.func, *attribute.list.func)))


class _Contents(NamedTuple):
    stateful_ops: set[str]
    #: Whether it has ops that `traced_ops` has rewritten.
    draws: bool


@functools.cache
def _contents(function: str) -> _Contents:
    """Of a traced function and all that it calls. No two functions of a process have the same name."""
    try:
        nodes = private.function_definition(function).node_def
    except tf.errors.NotFoundError:  # an attribute may also name an op
        nodes = []
    inner = [_contents(callee) for callee in callees(nodes)]
    return _Contents(
        stateful_random_ops(nodes).union(*(one.stateful_ops for one in inner)),
        any(node.name.endswith(traced_ops.COUNTING) for node in nodes) or any(one.draws for one in inner),
    )


def _stop(ops: set[str], when: str) -> None:
    message = (
        f"A traced function runs the stateful random op {', '.join(sorted(ops)[:5])} {when}, so a resume would differ. "
        "Trace it after dist_repro.init(), and build a model from its code or a .keras file, since a SavedModel keeps "
        "its ops. Build tf.data pipelines outside any tf.function. For any other op, use tf.random.stateless_*."
    )
    if determinism.mode() is True:
        raise ReproError(message)
    warn(message, suspect="stateful op")


def _check_call(function: str, inputs: object) -> None:
    global drawing_calls
    ops, draws = _contents(function)
    drawing_calls += draws
    if ops and counters.step >= 0:
        if steps.current() is None:
            _between_steps.update(ops)  # harmless if no step follows
        else:
            _stop(ops, "in a step")


@functools.cache
def install() -> None:
    private_tracing.before_calls(_check_call)


class StepWatcher(Observer):
    """Stops after a stateful op that ran between steps. One before the launch's first step does no harm."""

    def __init__(self) -> None:
        self._has_begun = False

    def before_step(self, step: Step) -> None:
        ops, has_begun, self._has_begun = _between_steps.copy(), self._has_begun, True
        _between_steps.clear()
        if ops and has_begun:
            _stop(ops, "between steps")
