"""Notices ways of reading a loader that would make a resume repeat or skip batches. It moves nothing."""

from __future__ import annotations

import gc
import itertools
import threading
from collections.abc import Collection

from dist_repro.errors import Once, ReproError, warn

_PREFETCH_SAFELY = "Iterate over the loader itself, and prefetch with num_workers and pin_memory."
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


class MisuseDetector:
    def __init__(self, name: str, *, shuffled: bool) -> None:
        self.name = name
        self.shuffled = shuffled
        self.ever_trained = False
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
        self._rest_was_read = False
        #: False once we have looked, or `run.steps` has seen what reads the loader. Looking scans the heap.
        self.may_be_cycled = True
        #: Where the last two passes that began at the first batch were cut short. It is saved, and stays empty in a
        #: loop that reads whole passes, so that such a loop's checkpoints have the same bytes after a resume.
        self.ends: list[int] = []
        #: Where a resumed pass began and ended.
        self._resumed_pass: tuple[int, int] | None = None
        self._once = Once()

    def check_thread(self, stepping_threads: Collection[int]) -> None:
        if stepping_threads and threading.get_ident() not in stepping_threads:
            raise ReproError(
                f"Loader {self.name!r} is being read by a background thread, as a prefetching wrapper does, "
                f"so its position and its random draws would depend on timing. {_PREFETCH_SAFELY}"
            )

    def step_began(self, batches_in_hand: int) -> None:
        self._before_step = batches_in_hand

    def trained(self, batches: int, *, first: bool, last: bool, managed: bool) -> None:
        """A step has used so many batches. `first` and `last` say where in the pass it was."""
        self.ever_trained, self._rest_was_read = True, False
        if first and self.may_read_ahead:
            self.may_read_ahead, self._skips_first = False, True
        before, self._first_step = self._first_step, batches if first else None
        if managed and not first and not last and before is not None and batches < before:
            if batches > self._before_step:  # the step itself fetches, which no `continue` does
                self._once.warn(self.read_ahead())
            self.may_read_ahead = not self._skips_first

    def step_ended(self, *, had_batch: bool) -> None:
        """Note the end of a step. `had_batch` says whether any loader gave that step one."""
        if self.may_read_ahead and self.just_exhausted and not had_batch:
            self._once.warn(self.read_ahead())
        self._peeks = self._peeks + 1 if self.peeked and self.shuffled and not had_batch else 0
        self.just_exhausted = self.peeked = False
        if self._peeks == _PEEKS:
            self._once.warn(
                f"Each step follows a new `next(iter(loader))` on loader {self.name!r}. That does not move the loader, "
                "so it gives the same batch every time. Keep one iterator, or loop with "
                "`for batch in run.steps(loader)`."
            )

    def ran_out(self, iterator: object) -> None:
        """Warn if `itertools.cycle` reads the loader. It looks once, as the first training pass runs out.

        After a resume a cycle goes wrong only at this point, long after the repeated steps.
        """
        if self.ever_trained and self.may_be_cycled:
            self.may_be_cycled = False
            if _is_in_a_cycle(iterator):
                warn(
                    f"itertools.cycle repeats the batches of loader {self.name!r} from memory, so a resume gets "
                    "others. Write a generator with `while True: yield from loader`."
                )

    def pass_ended(self, start: int, end: int, length: int) -> None:
        """Notices a limit on an epoch's batches that has counted from 0 again in the resumed epoch."""
        if start:
            self._resumed_pass = start, end
        elif end < length:
            self.ends = [*self.ends[-1:], end]
        else:
            self.ends, self._resumed_pass = [], None
        if self._resumed_pass and self.ends:
            (start, end), limit = self._resumed_pass, self.ends[-1]
            cut_short = self.ends == [limit, limit] and start <= limit < end == length <= start + limit
            if cut_short or (start <= limit and end == start + limit < length):
                self._once.warn(
                    f"This loop takes {limit} batches of loader {self.name!r} in an epoch, but took {end} in the "
                    "resumed one. If that epoch had the same limit, the resume is not exact. Count inside run.steps(), "
                    "as in `run.steps(itertools.islice(loader, limit))`, or with loader.position."
                )
            if len(self.ends) == 2 or end < length:
                self._resumed_pass = None

    def read_ahead(self) -> str:
        return (
            f"Loader {self.name!r} gave more batches to the first step of a pass than to the second. If a wrapper "
            f"prefetches batches ahead of the step, a resume skips those. {_PREFETCH_SAFELY}"
        )

    def rest_read_without_a_step(self, *, known_habit: bool) -> bool:
        """Note that the rest of the resumed epoch was read with no step.

        Returns True, with a warning, if that has happened before. The loop is then evidently waiting for the next
        epoch.
        """
        stuck, self._rest_was_read = self._rest_was_read and not known_habit, True
        if stuck:
            warn(
                f"The rest of the resumed epoch of loader {self.name!r} was read without any step, twice, so "
                "training skips it. Read the data for other purposes before resume(), or with another loader."
            )
        return stuck

    def resumed_epoch_dropped(self, wanted: int, resumed: int) -> None:
        warn(
            f"set_epoch({wanted}) drops the resumed position of loader {self.name!r} in epoch {resumed}, "
            "so data repeats. Loop with `for epoch in range(loader.epoch, epochs)`."
        )
