"""What `run.steps` returns: a loop whose every body is a step."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Generic, TypeVar, cast

from dist_repro.process.frames import how_left
from dist_repro.process.steps import Outcome
from dist_repro.run.core import RunCore
from dist_repro.run.interfaces import Destination
from dist_repro.trace import fingerprints

T = TypeVar("T")


class Steps(Generic[T]):
    """The iterable that `run.steps` returns. It has the length of what it wraps, for progress bars."""

    def __init__(self, core: RunCore, destination: Destination, over: int | Iterable[T]) -> None:
        self._core, self._destination, self._over = core, destination, over

    def _items(self) -> Iterable[object]:
        return range(self._core.progress.steps_done, self._over) if isinstance(self._over, int) else self._over

    def __len__(self) -> int:
        return len(cast(Sized, self._items()))

    def __iter__(self) -> Iterator[T]:
        core, inbox = self._core, self._core.inbox
        loop = None if isinstance(self._over, int) else core.open_loop(self._over)
        items = cast("Iterator[T]", loop.items() if loop else iter(self._items()))
        try:
            while True:
                try:
                    item = inbox.fetch(items)
                except StopIteration:
                    break
                # Our loaders fingerprint their own batches, in their workers.
                wanted = inbox.traced and loop is not None and not inbox.has_batch()
                fingerprint = fingerprints.of(item) if wanted else None
                core.place.enter(loop)
                step = core.begin_step()
                step.item = fingerprint
                try:
                    yield item
                except GeneratorExit:
                    if core.progress.step is step:
                        step.exit = how_left(sys._getframe().f_back)
                        core.end_step(Outcome.LEFT)
                        if loop:
                            loop.end(exhausted=False)
                    raise
                core.end_step(Outcome.FINISHED)
        except (Exception, KeyboardInterrupt):
            inbox.interrupt()
            self._destination.stop_if_checking()  # the signal may have killed a stock loader's workers
            raise
        finally:
            del items  # a traceback would keep the pass open
            if loop:
                loop.let_go()
        self._destination.stop_if_checking()  # the code after the loop is not for a run that has been stopped
        if loop:
            loop.end(exhausted=True)
