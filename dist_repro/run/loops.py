"""What `run.steps` returns: a loop whose every body is a step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from dist_repro.process.steps import Outcome
from dist_repro.run.parts import Parts
from dist_repro.trace import fingerprints

T = TypeVar("T")


class Steps(Generic[T]):
    """It has the length of what it wraps, for progress bars."""

    def __init__(self, parts: Parts, over: int | Iterable[T]) -> None:
        self._parts = parts
        self._over = over

    def _items(self) -> Any:
        return range(self._parts.stepper.steps_done, self._over) if isinstance(self._over, int) else self._over

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[T]:
        stepper, items = self._parts.stepper, iter(self._items())
        while True:
            try:
                item = stepper.inbox.fetch(items)
            except StopIteration:
                return
            # Our loaders fingerprint their own batches, in their workers.
            wanted = stepper.inbox.traced and not isinstance(self._over, int) and not stepper.inbox.has_batch()
            fingerprint = fingerprints.of(item) if wanted else None
            step = stepper.begin()
            step.item = fingerprint
            try:
                yield item
            except GeneratorExit:
                if stepper.step is step:
                    stepper.end(Outcome.LEFT)
                raise
            stepper.end(Outcome.FINISHED)
