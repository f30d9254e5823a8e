"""A loader's epoch and position, and which of its passes count as training."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Optional

from dist_repro.errors import ReproError, check_integer, warn
from dist_repro.process.progress import progress

#: A batch's fingerprint for each virtual rank, or one for None.
BatchFingerprints = Mapping[Optional[int], Any]

#: Cursors that have been iterated. `Run` tells each of them about its steps.
live: weakref.WeakSet[Position] = weakref.WeakSet()


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    epoch: int
    start: int
    length: int
    #: Identifies a sampler's order, to check that a resumed pass gets the same one.
    order: Any
    #: The position after the last batch handed out.
    taken: int
    #: A stream's order is its bookmark, which moves: this is the one after that batch.
    reached: Any
    #: Whether a batch was handed out since the last step ended.
    fresh: bool = False
    #: Batches used by each of the first two steps.
    first_steps: tuple[int, ...] = ()
    void: bool = False
    #: Of the batches handed out since the last step ended.
    marks: list[BatchFingerprints] = field(default_factory=list)


class Position:
    """Several passes can be open at once: a peek or an evaluation may run in the middle of training.

    At most one, the main pass, is being trained on. It alone has a say in what a checkpoint stores.
    """

    def __init__(self, name: str, *, shuffled: bool) -> None:
        self.name = name
        self.shuffled = shuffled
        #: Whether a `Run` stores this cursor. If none does, any pass longer than a peek counts as training.
        self.managed = False
        self.epoch = 0
        #: The position that steps have reached. A pass that is not resumed starts at 0.
        self._trained = 0
        self._order: Any = None
        self._open: list[Pass] = []
        self._main: Pass | None = None
        #: The place before a pass was counted as training without any step to show for it.
        self._before_guess: tuple[int, int, Any] | None = None
        self._just_ended = False
        self._resumed = False
        self._ever_trained = False
        self._ever_exhausted = False
        #: The batches of the step that ended last.
        self.used: list[BatchFingerprints] = []
        self._of_closed_passes: list[BatchFingerprints] = []

    def _in_hand(self) -> Pass | None:
        return self._main or (self._open[-1] if self._open else None)

    @property
    def position(self) -> int:
        current = self._in_hand()
        return current.taken if current else self._trained

    def at_end(self) -> bool:
        """Whether the batch in hand is the last of its pass, or the pass is over."""
        current = self._in_hand()
        return current is None or current.taken >= current.length

    def next_start(self) -> tuple[int, int]:
        """The epoch and position at which a pass opened now would begin."""
        return (self.epoch + 1, 0) if self._main else (self.epoch, self._trained)

    def next_order(self) -> Any:
        """What was stored of the order at that start."""
        return None if self._main else self._order

    def open(self, length: int, order: Any) -> Pass:
        epoch, start = self.next_start()
        if epoch == self.epoch and self._resumed and self._order not in (None, order):
            raise ReproError(
                f"The sampler of loader {self.name!r} gave another order for epoch {epoch} than before the "
                "resume. Make its order depend only on the global generators and on set_epoch(epoch), "
                "not on a counter of its own or on the time."
            )
        live.add(self)
        self._open.append(Pass(epoch, start, length, order, taken=start, reached=order))
        return self._open[-1]

    def take(self, current: Pass, marks: BatchFingerprints | None = None) -> None:
        if current.void:
            raise ReproError(
                f"This iterator over loader {self.name!r} was started before the loader was moved by "
                "resume(), load_state_dict() or set_epoch(). Make a new one with iter(loader) after that call."
            )
        current.taken += 1
        current.fresh = True
        if marks:
            current.marks.append(marks)
        if current is self._main:
            return
        self._open.remove(current)
        self._open.append(current)
        if progress.in_step and self._main is None:
            self._claim(current)
        elif not self.managed and current.taken - current.start > 1:
            before = self._before_guess or (self.epoch, self._trained, self._order)
            self._claim(current)
            self._before_guess = before

    def check_thread(self, *, draws_here: bool) -> None:
        if (self.managed or draws_here) and progress.thread not in (None, threading.get_ident()):
            raise ReproError(
                f"Loader {self.name!r} is being read by a background thread, as a prefetching wrapper does, "
                "so its position and its random draws would depend on timing. Iterate over the loader "
                "itself, and prefetch with num_workers and pin_memory."
            )

    def close(self, current: Pass, *, exhausted: bool) -> None:
        if current.void:
            return
        self._open.remove(current)
        was_main = current is self._main
        if was_main and progress.in_step:
            self._of_closed_passes += current.marks
        if was_main or (exhausted and self._main is None and current.epoch == self.epoch):
            unused = self.managed and self._resumed and not was_main and 0 < current.start < current.taken
            self._move(current.epoch + 1, 0, None)
            self._just_ended = was_main and not progress.in_step
            if exhausted:
                self._before_guess = None
                self._ever_exhausted = True
            if unused:
                warn(
                    f"The rest of the resumed epoch of loader {self.name!r} was read without any step, so "
                    "training skips it. Read the data for other purposes before resume(), or with another loader."
                )

    def set_epoch(self, epoch: int) -> None:
        epoch = check_integer("epoch", epoch, 0)
        if epoch == self.epoch and self._main is None:
            return
        if self._resumed and self.managed and epoch < self.epoch:
            warn(
                f"set_epoch({epoch}) drops the resumed position of loader {self.name!r} in epoch {self.epoch}, "
                "so data repeats. Loop with `for epoch in range(loader.epoch, epochs)`."
            )
        self._jump(epoch, 0, None)

    def state(self) -> dict[str, Any]:
        # A batch that is in hand, but whose step has not begun, must come again after a resume.
        current = self._in_hand()
        if current and (not self.managed or (progress.in_step and current is self._main)):
            return {"epoch": current.epoch, "position": current.taken, "order": current.reached}
        return {"epoch": self.epoch, "position": self._trained, "order": self._order}

    def load(self, epoch: int, position: int, order: Any) -> None:
        self._jump(epoch, position, order)
        self._resumed = True

    def adopt(self) -> None:
        """From now on steps show what was trained on. Passes so far were peeks and sanity checks."""
        self.managed = True
        self._ever_exhausted = False
        live.add(self)
        if self._before_guess:
            self._jump(*self._before_guess)
        for current in self._open:
            current.fresh, current.marks = False, []

    def step_began(self) -> None:
        if self._open and not (self._main and self._main.fresh):
            used = next((current for current in reversed(self._open) if current.fresh), None)
            if used:
                self._claim(used)

    def step_ended(self) -> bool:
        """Count the step's batches as trained on. True if they were the last of a pass."""
        self.step_began()
        main, ended, self._just_ended = self._main, self._just_ended, False
        self.used, self._of_closed_passes = self._of_closed_passes + (main.marks if main else []), []
        if main and main.fresh:
            if len(main.first_steps) < 2:
                self._watch_for_prefetching(main)
            self._trained, self._order = main.taken, main.reached
            self._before_guess = None
            self._ever_trained = True
            ended = main.taken >= main.length
        for current in self._open:
            current.fresh, current.marks = False, []
        return ended

    def _watch_for_prefetching(self, main: Pass) -> None:
        main.first_steps += (main.taken - self._trained,)
        if self.managed and main.first_steps[-1] < main.first_steps[0] and main.taken < main.length:
            warn(
                f"Loader {self.name!r} gave {main.first_steps[0]} batches to the first step of a pass and "
                f"{main.first_steps[1]} to the second. If a wrapper prefetches batches ahead of the step, a "
                "resume skips those. Iterate over the loader itself, and prefetch with num_workers and pin_memory."
            )

    def _claim(self, current: Pass) -> None:
        self._move(current.epoch, current.start, current.order)
        self._main = current
        self._just_ended = False

    def _jump(self, epoch: int, position: int, order: Any) -> None:
        for current in self._open:
            current.void = True
        self._open.clear()
        self._before_guess = None
        self._move(epoch, position, order)

    def _move(self, epoch: int, position: int, order: Any) -> None:
        self.epoch, self._trained, self._order = epoch, position, order
        self._main = None
        self._resumed = False


def any_in_hand() -> bool:
    """Whether a loader has handed out a batch that no step has used yet."""
    return any(current.fresh for cursor in live for current in cursor._open)


def misuses() -> Iterator[str]:
    """The ways of reading data, seen so far, that would make a resume repeat or skip batches."""
    stepping = any(cursor.managed and cursor._ever_trained for cursor in live)
    for cursor in live:
        if not cursor.managed:
            if cursor._main and cursor._ever_trained:
                yield (
                    f"Steps are reading loader {cursor.name!r}, which is not in `state`, so a resume would "
                    "start it again from the beginning. Add it: Run(path, dict(..., loader=loader))."
                )
        elif not stepping and cursor._main is None and cursor.shuffled:
            read_ahead = any(current.fresh and current.taken - current.start > 1 for current in cursor._open)
            if read_ahead or cursor._ever_exhausted:
                yield (
                    f"Loader {cursor.name!r} was read, but not batch by batch between steps, so a resume "
                    "would repeat or skip data. Loop with `for batch in run.steps(loader)`."
                )
