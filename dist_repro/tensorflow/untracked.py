"""Finds the optimizers, generators and variables that a run does not save."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Callable

import tensorflow as tf

from dist_repro import objects
from dist_repro.errors import ReproError
from dist_repro.process import frame_variables, frames, lifetimes
from dist_repro.process.steps import Observer, Step
from dist_repro.run.scopes import helpers
from dist_repro.tensorflow import leaves, private, private_keras, seed_variables, variables
from dist_repro.tensorflow.data import overlap
from dist_repro.trace import fingerprints


def find(objects: Sequence[object], known: Sequence[object]) -> Iterator[tuple[object, Callable[[], object]]]:
    """The optimizers that `known` does not cover."""
    optimizers = [value for value in known if private_keras.is_optimizer(value)]
    covered = {id(inner) for value in optimizers for inner in (value, *vars(value).values())}
    candidates = {cls for cls in set(map(type, objects)) if any("Optimizer" in b.__name__ for b in cls.__mro__)}
    for value in objects:
        if type(value) in candidates and id(value) not in covered and private_keras.is_optimizer(value):
            yield value, functools.partial(_count_of_updates, value)


def _count_of_updates(optimizer: object) -> object:
    return variables.read(private_keras.optimizer_variables(optimizer)[:1])


def _digest(variable: private.Variable) -> str:
    return fingerprints.of(variable).result()


def _loose_variables(state: Sequence[object]) -> list[tf.Variable]:
    """Those to which neither `state` nor the script's variables lead, such as one in a library's globals."""
    heap, running = gc.get_objects(), [frame for frame, _ in frames.running()]
    while running and objects.is_machinery(running[-1].f_globals):  # what has launched the script
        running.pop()
    graphs = [one for one in heap if issubclass(type(one), tf.Graph)]
    modules = [vars(one) for one in list(sys.modules.values()) if type(one) is ModuleType]
    found = [one for one in heap if issubclass(type(one), tf.Variable) and private.is_plain_variable(one)]
    # Mostly `state` leads to them all, which spares a search through the script's data.
    found = lifetimes.out_of_reach(found, state, avoid=[*modules, *graphs])
    users = [frame.f_globals for frame in running if not objects.is_machinery(frame.f_globals)]
    users += [vars(module) for namespace in users for module in helpers(namespace)]
    libraries = [one for one in modules if not any(one is namespace for namespace in users)]
    roots = [*state, *users, *(value for frame in running for value in frame_variables.read(frame).values())]
    return lifetimes.out_of_reach(found, roots, avoid=[*libraries, *graphs])


class UntrackedCheck(Observer):
    """Stops if a launch's second step changes a generator or a variable that no checkpoint holds.

    The first step has made whatever is made lazily.
    """

    def __init__(self, state: Sequence[object]) -> None:
        self._state, self._steps = state, 0
        self._generators: list[tuple[private.Generator, str]] = []
        self._variables: list[tuple[tf.Variable, str]] = []

    def before_step(self, step: Step) -> None:
        self._steps += 1
        if self._steps == 2 and private.started():
            overlap.stop_watching()
            known = {id(one): one for named in seed_variables.owners(create=True).values() for one in named}
            generators = seed_variables.all_generators()
            self._generators = [(one, _digest(one.state)) for one in generators if id(one) not in known]
            loose = _loose_variables([*self._state, *known.values(), *generators])
            self._variables = [(one, _digest(one)) for one in loose]

    def after_step(self, step: Step) -> None:
        if self._steps != 2:
            return
        generators, loose, self._generators, self._variables = self._generators, self._variables, [], []
        if any(one not in leaves.followed and _digest(one.state) != before for one, before in generators):
            raise ReproError(
                "A step draws from a Keras layer or a generator that neither `state` nor the script's variables lead "
                "to, so a resume would differ. Add it to `state`, after building it."
            )
        if changed := [one.name for one, before in loose if _digest(one) != before]:
            raise ReproError(
                f"A step changes the tf.Variable {changed[0]}, which neither `state` nor the script's variables lead "
                "to, so a resume would differ. Add it to `state`."
            )
