"""A traced step keeps the Python values that it was traced with, whatever a callback sets them to afterwards.

So a resumed `fit` traces its steps with the values of that time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypedDict

from dist_repro.rng import derivations, global_generators
from dist_repro.rng.streams import isolate_rng
from dist_repro.run.core import RunCore
from dist_repro.state.changes import Change
from dist_repro.state.writing_back import Values
from dist_repro.tensorflow import private_keras
from dist_repro.tensorflow.feeder import stock_function
from dist_repro.tensorflow.state import ModelEntry

TRAIN, TEST = "train_function", "test_function"


class Then(TypedDict):
    """What training had changed when a function was traced: by entry in the attributes, and in the variables."""

    step: int
    attributes: dict[str, Values]
    variables: dict[str, Change]


class Traces:
    def __init__(self, core: RunCore, entry: ModelEntry) -> None:
        self._core, self._model, self._traced = core, entry.target, entry.traced
        if not private_keras.is_keras3(private_keras.keras_of(self._model)):
            self._traced.pop(TRAIN, None)  # Keras 2 traces the train step anew in each call

    def _numbers(self) -> dict[str, Values]:
        entries = self._core.registry.all_entries().items()
        followed = {name: one.attributes for name, one in entries if name not in self._core.registry.loaders}
        return {name: attributes.changed_numbers() for name, attributes in followed.items() if attributes}

    def _set_numbers(self, numbers: Mapping[str, Values]) -> None:
        for name, entry in self._core.registry.all_entries().items():
            if entry.attributes and name in numbers:
                entry.attributes.set_numbers(numbers[name])

    def _is_noted(self, kind: str) -> bool:
        return kind in self._traced and self._traced[kind][0] is stock_function(self._model, kind)

    def note(self, kind: str) -> None:
        """Call it before each use of the function."""
        if not self._is_noted(kind) and not self._model.run_eagerly:
            step, variables = self._core.progress.steps_done, self._core.guide.calls.small_changes()
            then = Then(step=step, attributes=self._numbers(), variables=variables)
            self._traced[kind] = stock_function(self._model, kind), then

    def capture(self) -> dict[str, Then]:
        return {kind: then for kind, (_, then) in self._traced.items() if self._is_noted(kind)}

    def load(self, saved: Mapping[str, Any]) -> None:
        """Take the model's present functions for the saved ones."""
        self._traced.clear()
        self._traced.update({kind: (stock_function(self._model, kind), then) for kind, then in saved.items()})

    @contextmanager
    def as_then(self, then: Then) -> Iterator[bool]:
        """Yields whether any of the values is another now. Only a resume's arrival puts the variables back."""
        core, now = self._core, self._numbers()
        self._set_numbers(then["attributes"])
        differs = now != then["attributes"] or core.guide.calls.has_other(then["variables"])
        core.guide.calls.put_back(then["variables"])
        try:
            with isolate_rng():
                global_generators.rekey(derivations.step(core.job.seed, then["step"], core.keyed_rank))
                yield differs
        finally:
            self._set_numbers(now)
