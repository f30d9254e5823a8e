"""What `run.steps` returns: a loop whose every body is a step."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from dist_repro.process.frames import how_left
from dist_repro.process.steps import Outcome
from dist_repro.run.own_checkpoints import OwnCheckpoints
from dist_repro.run.parts import Parts
from dist_repro.run.saver import Saver
from dist_repro.trace import fingerprints

T = TypeVar("T")


class Steps(Generic[T]):
    """The iterable that `run.steps` returns. It has the length of what it wraps, for progress bars."""

    def __init__(self, parts: Parts, saver: Saver | OwnCheckpoints, over: int | Iterable[T]) -> None:
        self._parts, self._saver, self._over = parts, saver, over

    def _items(self) -> Any:
        return range(self._parts.stepper.steps_done, self._over) if isinstance(self._over, int) else self._over

    def __len__(self) -> int:
        return len(self._items())

    def __iter__(self) -> Iterator[T]:
        stepper, place = self._parts.stepper, self._saver.place
        loop, items = (None, iter(self._items())) if isinstance(self._over, int) else place.open_loop(self._over)
        try:
            while True:
                try:
                    item = stepper.inbox.fetch(items)
                except StopIteration:
                    break
                # Our loaders fingerprint their own batches, in their workers.
                wanted = stepper.inbox.traced and loop is not None and not stepper.inbox.has_batch()
                fingerprint = fingerprints.of(item) if wanted else None
                place.enter(loop)
                step = stepper.begin()
                step.item = fingerprint
                try:
                    yield item
                except GeneratorExit:
                    if stepper.step is step:
                        step.exit = how_left(sys._getframe().f_back)
                        stepper.end(Outcome.LEFT)
                        place.end(loop, exhausted=False)
                    raise
                stepper.end(Outcome.FINISHED)
        except (Exception, KeyboardInterrupt):
            stepper.inbox.interrupt()
            self._saver.stop_if_checking()  # the signal may have killed a stock loader's workers
            raise
        finally:
            del items  # a traceback would keep the pass open
            if loop is not None:
                loop.let_go()
        self._saver.stop_if_checking()  # the code after the loop is not for a run that has been stopped
        place.end(loop, exhausted=True)
