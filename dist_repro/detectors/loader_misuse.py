"""Notices ways of reading a loader that would make a resume repeat or skip batches."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterator

from dist_repro.data.inbox import Inbox
from dist_repro.data.passes import PREFETCH_SAFELY, Ending, Pass, Passes, PassObserver
from dist_repro.errors import Once, warn
from dist_repro.process.steps import Outcome, Step
from dist_repro.run.interfaces import Detector
from dist_repro.run.loop_place import SavedPlace

#: So many steps in a row, each after a fresh `next(iter(loader))`, show that training feeds on those.
_PEEKS = 3


def _is_in_a_cycle(iterator: object) -> bool:
    """Whether an `itertools.cycle` reads it, perhaps through a few other iterators."""
    readers = [found for found in gc.get_objects() if type(found) is itertools.cycle]
    for _ in range(4):
        readers = [held for held in gc.get_referents(*readers) if hasattr(type(held), "__next__")]
        if any(held is iterator for held in readers):
            return True
    return False


def read_ahead(passes: Passes) -> str:
    return (
        f"Loader {passes.name!r} gave more batches to the first step of a pass than to the second. If a wrapper "
        f"prefetches batches ahead of the step, a resume skips those. {PREFETCH_SAFELY}"
    )


class Usage(PassObserver):
    """How one loader is read."""

    def __init__(self) -> None:
        self.ever_exhausted = False
        #: Since the last step: whether the main pass has run out, and whether one batch was read and its pass dropped.
        self.just_exhausted = self.peeked = False
        #: Whether a pass's first step got more batches than its second. A wrapper that reads ahead does that, and so
        #: does a loop that skips the first batch. Only the end of the pass tells them apart.
        self.may_read_ahead = False
        self._skips_first = False
        #: How often the resumed pass was opened and dropped again, with no step.
        self.resumed_passes_dropped = 0
        #: How many batches the last step used, if it was the first of its pass.
        self._first_step: int | None = None
        self._before_step = 0
        self._peeks = 0
        #: False once we have looked, which scans the heap.
        self._may_be_cycled = True
        #: Where a resumed pass began and ended.
        self._resumed_pass: tuple[int, int] | None = None
        self._once = Once()

    def closed(self, passes: Passes, current: Pass, ending: Ending, *, was_main: bool) -> None:
        start = current.start
        if was_main:
            if passes.managed:
                self._check_limit(passes, start.batches, current.taken, current.length)
            if ending is Ending.EXHAUSTED:
                self.ever_exhausted = self.just_exhausted = True
        elif ending is not Ending.EXHAUSTED:
            self.peeked |= current.taken == start.batches + 1 and not passes.training
            self.resumed_passes_dropped += passes.resumed and start.batches > 0
        elif not passes.training and start.epoch == passes.epoch:
            self.ever_exhausted = True

    def step_began(self, passes: Passes) -> None:
        self._before_step = passes.unstepped_batches()

    def stepped(self, passes: Passes, batches: int, *, first: bool, last: bool) -> None:
        if first and self.may_read_ahead:
            self.may_read_ahead, self._skips_first = False, True
        before, self._first_step = self._first_step, batches if first else None
        if passes.managed and not first and not last and before is not None and batches < before:
            if batches > self._before_step:  # the step itself fetches, which no `continue` does
                self._once.warn(read_ahead(passes))
            self.may_read_ahead = not self._skips_first

    def step_ended(self, passes: Passes, *, had_batch: bool) -> None:
        """Note the end of a step. `had_batch` says whether any loader gave that step one."""
        if self.may_read_ahead and self.just_exhausted and not had_batch:
            self._once.warn(read_ahead(passes))
        self._peeks = self._peeks + 1 if self.peeked and passes.shuffled and not had_batch else 0
        self.just_exhausted = self.peeked = False
        if self._peeks == _PEEKS:
            self._once.warn(
                f"Each step follows a new `next(iter(loader))` on loader {passes.name!r}. That does not move the "
                "loader, so it gives the same batch every time. Keep one iterator, or loop with "
                "`for batch in run.steps(loader)`."
            )

    def ran_out(self, passes: Passes, iterator: object) -> None:
        """Warn if `itertools.cycle` reads the loader. It looks once, as the first training pass runs out.

        After a resume a cycle goes wrong only at this point, long after the repeated steps.
        """
        if passes.managed and passes.ever_stepped and not passes.given_to_steps and self._may_be_cycled:
            self._may_be_cycled = False
            if _is_in_a_cycle(iterator):
                warn(
                    f"itertools.cycle repeats the batches of loader {passes.name!r} from memory, so a resume gets "
                    "others. Write a generator with `while True: yield from loader`."
                )

    def _check_limit(self, passes: Passes, start: int, end: int, length: int) -> None:
        """Notices a limit on an epoch's batches that has counted from 0 again in the resumed epoch."""
        if start:
            self._resumed_pass = start, end
        elif end >= length:
            self._resumed_pass = None
        if self._resumed_pass and passes.ends:
            (start, end), limit = self._resumed_pass, passes.ends[-1]
            cut_short = passes.ends == [limit, limit] and start <= limit < end == length <= start + limit
            if cut_short or (start <= limit and end == start + limit < length):
                self._once.warn(
                    f"This loop takes {limit} batches of loader {passes.name!r} in an epoch, but took {end} in the "
                    "resumed one. If that epoch had the same limit, the resume is not exact. Count inside run.steps(), "
                    "as in `run.steps(itertools.islice(loader, limit))`, or with loader.position."
                )
            if len(passes.ends) == 2 or end < length:
                self._resumed_pass = None

    def gave_up_resumed_epoch(self, passes: Passes) -> None:
        warn(
            f"The rest of the resumed epoch of loader {passes.name!r} was read without any step, twice, so "
            "training skips it. Read the data for other purposes before resume(), or with another loader."
        )

    def went_back(self, passes: Passes, epoch: int) -> None:
        warn(
            f"set_epoch({epoch}) drops the resumed position of loader {passes.name!r} in epoch {passes.epoch}, "
            "so data repeats. Loop with `for epoch in range(loader.epoch, epochs)`."
        )


def usage_of(passes: Passes) -> Usage:
    assert isinstance(passes.observer, Usage)
    return passes.observer


class LoaderMisuse(Detector):
    """Compares how each loader is read with the steps of one run."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox, inbox.make_observer = inbox, Usage
        #: Each shuffled pass that steps have begun over a loader outside `state`: by name, epoch and first batch.
        self._first_batches: dict[tuple[str, int, str], weakref.ref[Passes]] = {}
        self._once = Once()

    def restart(self, saved: SavedPlace, *, exact: bool) -> None:
        self._once_since_resume = Once()
        for passes in self._inbox.own:
            self._inbox.observe(passes)
            usage_of(passes).ever_exhausted = False

    def before_step(self, step: Step) -> None:
        for passes in self._inbox.loaders():
            usage_of(passes).step_began(passes)

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            return
        inbox = self._inbox
        for passes in inbox.own:
            usage_of(passes).step_ended(passes, had_batch=inbox.had_batch)
        for passes in inbox.last_others or ():
            usage_of(passes).step_ended(passes, had_batch=inbox.had_batch)
            if passes.shuffled and passes.training and passes.taken == 1:
                self._check_rebuilt(passes, step)

    def _check_rebuilt(self, passes: Passes, step: Step) -> None:
        content = "".join(fingerprint.result() for batch in step.batches for fingerprint in batch.values())
        first = self._first_batches.setdefault((passes.name, passes.epoch, content), weakref.ref(passes))
        if first() is not passes:
            self._once.warn(
                f"Loader {passes.name!r} has been built again, and has started over at epoch {passes.epoch}, so it "
                "repeats its order and augmentation. Build it once and put it in `state`, or call set_epoch(epoch).",
                about="rebuilt",
            )

    def before_save(self) -> None:
        for message in self._misuses():
            self._once_since_resume.warn(message)

    def _misuses(self) -> Iterator[str]:
        """The ways of reading data, seen so far, that would make a resume repeat or skip batches."""
        for passes in self._inbox.all_others:
            if passes.training and passes.ever_stepped:
                yield (
                    f"Steps are reading loader {passes.name!r}, which is not in `state`, so a resume would "
                    "start it again from the beginning. Add it: Run(path, dict(..., loader=loader))."
                )
        if any(passes.ever_stepped for passes in self._inbox.own):
            return
        for passes in self._inbox.own:
            if usage_of(passes).resumed_passes_dropped > 1 and self._inbox.awaits_first_step:
                yield (
                    f"Each pass over loader {passes.name!r} since the resume was left before any step, so the run is "
                    "stuck in its resumed epoch. Limit an epoch with `run.steps(itertools.islice(loader, limit))`."
                )
            was_read = passes.unstepped_batches() > 1 or usage_of(passes).ever_exhausted
            if was_read and passes.shuffled and not passes.training:
                yield (
                    f"Loader {passes.name!r} was read, but not batch by batch between steps, so a resume "
                    "would repeat or skip data. Loop with `for batch in run.steps(loader)`."
                )
