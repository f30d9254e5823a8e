"""What `run.steps` and `run.epochs` return."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Generic, TypeVar, cast

from dist_repro.process import steps
from dist_repro.process.frames import how_left
from dist_repro.process.steps import Exit, Outcome
from dist_repro.run.core import RunCore
from dist_repro.run.interfaces import Destination
from dist_repro.trace import fingerprints

T = TypeVar("T")


class Steps(Generic[T]):
    """A loop whose every body is a step. It has the length of what it wraps, for progress bars."""

    def __init__(self, core: RunCore, destination: Destination, over: int | Iterable[T]) -> None:
        self._core, self._destination, self._over = core, destination, over

    def _items(self) -> Iterable[object]:
        return range(self._core.progress.steps_done, self._over) if isinstance(self._over, int) else self._over

    def __len__(self) -> int:
        return len(cast(Sized, self._items()))

    def __iter__(self) -> Iterator[T]:
        core, inbox, guide = self._core, self._core.inbox, self._core.guide
        loop = items = None
        try:
            loop, items = guide.open_steps(self._items(), is_total=isinstance(self._over, int))
            if items is not None:
                self._destination.at_head()
            while items is not None:
                try:
                    item = inbox.fetch(items)
                except StopIteration:
                    break
                # Our loaders fingerprint their own batches, in their workers.
                wanted = inbox.traced and loop is not None and not inbox.has_batch()
                fingerprint = fingerprints.of(item) if wanted else None
                step = core.begin_step(of_script=True, in_steps_loop=True)
                step.item = fingerprint
                try:
                    yield cast(T, item)
                except GeneratorExit:
                    if core.progress.step is step:
                        step.exit = how_left(sys._getframe().f_back)
                        core.end_step(Outcome.LEFT)
                        guide.script.loop_ended()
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
        guide.script.loop_ended()
        if loop:
            loop.end(exhausted=True)


class Epochs:
    """The epoch numbers that are left. An epoch is done when the loop asks for the next, or is left by `break`."""

    def __init__(self, core: RunCore, destination: Destination, total: int) -> None:
        self._core, self._destination, self._total = core, destination, total

    def __len__(self) -> int:
        return max(0, self._total - self._core.place.epochs_done)

    def __iter__(self) -> Iterator[int]:
        place, guide = self._core.place, self._core.guide
        while True:
            self._destination.stop_if_checking()
            if not guide.open_epoch(is_last=place.epochs_done >= self._total):
                return
            generators = place.epoch_generators
            try:
                yield place.epochs_done
            except GeneratorExit:
                steps.epoch = None
                if place.epoch_generators is generators and how_left(sys._getframe().f_back) is Exit.BREAK:
                    guide.close_epoch()
                raise
            guide.close_epoch()
