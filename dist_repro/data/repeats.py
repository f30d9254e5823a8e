"""Warns of a script that gets the same batches again and again from a shuffled loader, which a stock one would vary."""

from __future__ import annotations

import weakref

from dist_repro.data.inbox import Inbox
from dist_repro.data.passes import Passes
from dist_repro.errors import Once
from dist_repro.process.steps import Observer, Outcome, Step

#: So many steps in a row, each after a fresh `next(iter(loader))`, show that training feeds on those.
_PEEKS = 3


class Repeats(Observer):
    def __init__(self, inbox: Inbox) -> None:
        self._inbox, self._once, self._peeks = inbox, Once(), dict[str, int]()
        #: Each shuffled pass that steps have begun over a loader outside `state`: by name, epoch and first batch.
        self._first_batches: dict[tuple[str, int, str], weakref.ref[Passes]] = {}

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            return
        inbox = self._inbox
        for passes in [*inbox.own, *inbox.last_others] if inbox.last_others else inbox.own:
            if passes.peeked or self._peeks:
                self._count_peeks(passes)
            if not passes.managed and passes.shuffled and passes.training and passes.taken == 1:
                self._check_rebuilt(passes, step)

    def _count_peeks(self, passes: Passes) -> None:
        count, peeked, passes.peeked = self._peeks.pop(passes.name, 0) + 1, passes.peeked, False
        if peeked and passes.shuffled and not self._inbox.had_batch:
            self._peeks[passes.name] = count
        if passes.name in self._peeks and count == _PEEKS:
            self._once.warn(
                f"Each step follows a new `next(iter(loader))` on loader {passes.name!r}. That does not move the "
                "loader, so it gives the same batch every time. Keep one iterator, or loop with "
                "`for batch in run.steps(loader)`."
            )

    def _check_rebuilt(self, passes: Passes, step: Step) -> None:
        content = "".join(fingerprint.result() for batch in step.batches for fingerprint in batch.values())
        first = self._first_batches.setdefault((passes.name, passes.epoch, content), weakref.ref(passes))
        if first() is not passes:
            self._once.warn(
                f"Loader {passes.name!r} has been built again, and has started over at epoch {passes.epoch}, so it "
                "repeats its order and augmentation. Build it once and put it in `state`, or call set_epoch(epoch).",
                about="rebuilt",
            )
