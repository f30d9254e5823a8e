"""Finds Keras optimizers that a run does not save."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Callable

from dist_repro.tensorflow import private, variables


def find(objects: Sequence[object], known: Sequence[object]) -> Iterator[tuple[object, Callable[[], object]]]:
    """The optimizers that `known` does not cover. `graphs.StepWatcher` finds the generators."""
    optimizers = [value for value in known if private.is_optimizer(value)]
    covered = {id(inner) for value in optimizers for inner in (value, *vars(value).values())}
    candidates = {cls for cls in set(map(type, objects)) if any("Optimizer" in b.__name__ for b in cls.__mro__)}
    for value in objects:
        if type(value) in candidates and id(value) not in covered and private.is_optimizer(value):
            yield value, functools.partial(_count_of_updates, value)


def _count_of_updates(optimizer: object) -> object:
    return variables.read(private.optimizer_variables(optimizer)[:1])
