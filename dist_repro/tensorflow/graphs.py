"""Finds randomness in a step that a resume could not restore."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import tensorflow as tf

from dist_repro.errors import warn
from dist_repro.process.steps import Observer, Step
from dist_repro.tensorflow import private, seed_variables, variables
from dist_repro.tensorflow.data import overlap

#: Ops that keep a counter inside their kernel.
_STATEFUL = re.compile(
    r"Random(Uniform|UniformInt|StandardNormal|Shuffle|Gamma|Poisson|PoissonV2|Crop)|(Parameterized)?TruncatedNormal"
    r"|Multinomial|SampleDistortedBoundingBox(V2)?|\w+CandidateSampler"
)


def stateful_random_ops(nodes: Iterable[tf.compat.v1.NodeDef]) -> set[str]:
    return {f"{node.op} ({node.name})" for node in nodes if _STATEFUL.fullmatch(node.op)}


def callees(nodes: Iterable[tf.compat.v1.NodeDef]) -> Iterator[str]:
    for node in nodes:
        for attribute in node.attr.values():
            yield from filter(None, (function.name for function in (attribute.func, *attribute.list.func)))


class StepWatcher(Observer):
    """Names stateful ops in the traced functions that steps call, and generators that no step keys."""

    def __init__(self) -> None:
        self._ops: dict[str, set[str]] = {}
        self._names: set[str] = set()
        self._suspects: set[str] = set()
        self._reported: set[str] = set()
        self._called: set[str] = set()
        self._watching = False
        self._steps = 0
        self._untracked: list[tuple[private.Generator, list[int]]] = []

    def _ops_of(self, function: str) -> set[str]:
        if function not in self._ops:
            found: set[str] = set()
            self._ops[function] = found
            # TensorFlow wraps single eager ops in functions too. Those take their seeds from us.
            if not function.startswith("__wrapped__"):
                try:
                    nodes = private.function_nodes(function)
                except tf.errors.NotFoundError:  # collected in the meantime
                    return found
                found.update(stateful_random_ops(nodes), *map(self._ops_of, callees(nodes)))
        return self._ops[function]

    def _note_call(self, name: str | bytes, *args: object, **kwargs: object) -> None:
        self._called.add(name.decode() if isinstance(name, bytes) else name)

    def before_step(self, step: Step) -> None:
        self._steps += 1
        names = private.function_names()
        if names != self._names:
            new, self._names = names - self._names, names
            self._suspects = (self._suspects & names) | {name for name in new if self._ops_of(name) - self._reported}
        # Watching slows eager ops, so it is done only while there may be something to find.
        self._watching = self._steps == 1 or bool(self._suspects)
        if self._watching:
            private.watch_calls(self._note_call, on=True)
        if self._steps == 2:  # the first step has made whatever is made lazily
            overlap.stop_watching()
            self._untracked = [(generator, _state(generator)) for generator in _untracked_generators()]

    def after_step(self, step: Step) -> None:
        if self._watching:
            self._watching = False
            private.watch_calls(self._note_call, on=False)
            called, self._called = self._called & private.function_names(), set()
            if ops := set().union(*map(self._ops_of, called)) - self._reported:
                self._reported |= ops
                self._suspects = {name for name in self._suspects if self._ops[name] - self._reported}
                warn(
                    f"A traced step runs the stateful random op {', '.join(sorted(ops)[:5])}, whose counter cannot "
                    "be saved, so a resume will differ. Draw from tf.random.get_global_generator(), from a "
                    "generator in `state`, or with tf.random.stateless_*. Build Keras 2 layers after init().",
                    suspect="stateful op",
                )
        untracked, self._untracked = self._untracked, []
        if any(_state(generator) != before for generator, before in untracked):
            warn(
                "A step draws from a Keras layer or a generator that is not in `state`, so a resume will differ. "
                "Add every model, augmentation layer and generator to `state`, after building it.",
                suspect="forgotten state",
            )


def _state(generator: private.Generator) -> list[int]:
    return list(variables.read([generator.state])[0])


def _untracked_generators() -> list[private.Generator]:
    known = {id(generator) for generators in seed_variables.owners(create=True).values() for generator in generators}
    return [generator for generator in seed_variables.all_generators() if id(generator) not in known]
