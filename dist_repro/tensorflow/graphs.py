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
from dist_repro.tensorflow import leaves, private, private_tracing, seed_variables, traced_ops, variables
from dist_repro.tensorflow.data import overlap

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
        for attribute in node.attr.values():
            yield from filter(None, (function.name for function in (attribute.func, *attribute.list.func)))


class _Contents(NamedTuple):
    stateful_ops: set[str]
    #: Whether it has ops that `traced_ops` has rewritten.
    draws: bool


@functools.cache
def _contents(function: str) -> _Contents:
    """Of a traced function and all that it calls. No two functions of a process have the same name."""
    try:
        nodes = private.function_nodes(function)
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


def _check_call(function: str) -> None:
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
    """Stops after a stateful op that ran between steps, or a draw from a generator that no checkpoint holds."""

    def __init__(self) -> None:
        self._steps = 0
        self._untracked: list[tuple[private.Generator, list[int]]] = []

    def before_step(self, step: Step) -> None:
        self._steps += 1
        ops = _between_steps.copy()
        _between_steps.clear()
        if ops and self._steps > 1:
            _stop(ops, "between steps")
        if self._steps == 2:  # the first step has made whatever is made lazily
            overlap.stop_watching()
            self._untracked = [(generator, _state(generator)) for generator in _untracked_generators()]

    def after_step(self, step: Step) -> None:
        untracked, self._untracked = self._untracked, []
        if any(one not in leaves.followed and _state(one) != before for one, before in untracked):
            raise ReproError(
                "A step draws from a Keras layer or a generator that neither `state` nor the script's variables lead "
                "to, so a resume would differ. Add it to `state`, after building it."
            )


def _state(generator: private.Generator) -> list[int]:
    return list(variables.read([generator.state])[0])


def _untracked_generators() -> list[private.Generator]:
    known = {id(generator) for generators in seed_variables.owners(create=True).values() for generator in generators}
    return [generator for generator in seed_variables.all_generators() if id(generator) not in known]
