"""A loader's epoch and position, and which of its passes count as training."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dist_repro.data import inbox as inboxes
from dist_repro.data.inbox import Inbox
from dist_repro.data.misuse import MisuseDetector
from dist_repro.errors import ReproError, check_integer
from dist_repro.process import steps
from dist_repro.process.steps import BatchFingerprints, Step


class Place(NamedTuple):
    """Where a pass begins."""

    epoch: int
    position: int = 0
    #: For a sampler, a digest of its order, which a resumed pass must get again. For an iterable dataset, the
    #: bookmark from which its shards go on.
    order: Any = None


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    start: Place
    length: int
    #: The position after the last batch that was handed out.
    taken: int
    #: `Place.order` after that batch.
    order: Any
    #: The batches handed out since the last step ended.
    in_hand: list[BatchFingerprints] = field(default_factory=list)
    #: Whether the loader has since been moved by hand.
    void: bool = False

    @property
    def reached(self) -> Place:
        return Place(self.start.epoch, self.taken, self.order)


class Position:
    """Several passes can be open at once, since a peek or an evaluation may run in the middle of training.

    At most one, the main pass, is being trained on. It alone has a say in what a checkpoint stores.
    """

    def __init__(self, name: str, *, shuffled: bool) -> None:
        self.name = name
        self.misuse = MisuseDetector(name, shuffled=shuffled)
        #: Whether the loader has been in a `Run`'s state.
        self.managed = False
        self._owners: weakref.WeakSet[Inbox] = weakref.WeakSet()
        #: The place that steps have reached.
        self._place = Place(0)
        self._open: list[Pass] = []
        self._main: Pass | None = None
        #: Without a `Run`, we guess that reading two batches means training. This is the place from before that
        #: guess, so that `adopt` can undo it.
        self._before_guess: Place | None = None
        #: Whether the main pass was closed between steps, as by a wrapper that reads ahead.
        self._just_ended = False
        self._resumed = False
        #: Batches of the step in progress whose pass has been closed.
        self._of_closed_passes: list[BatchFingerprints] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owners": weakref.WeakSet()}  # a copy of a loader is in no run's state

    @property
    def epoch(self) -> int:
        return self._place.epoch

    @property
    def taken(self) -> int:
        current = self._in_use()
        return current.taken if current else self._place.position

    @property
    def training(self) -> bool:
        """Whether a main pass is open."""
        return self._main is not None

    @property
    def traced(self) -> bool:
        """Whether its batches need fingerprints."""
        return any(inbox.traced for inbox in self._owners or inboxes.live)

    def _in_use(self) -> Pass | None:
        return self._main or (self._open[-1] if self._open else None)

    def _in_step(self) -> bool:
        return any(inbox.step for inbox in self._owners) if self._owners else steps.current() is not None

    def at_end(self) -> bool:
        """Whether the batch in hand is the last of its pass, or the pass is over."""
        current = self._in_use()
        return current is None or current.taken >= current.length

    def unstepped_batches(self) -> int:
        """The most batches that an open pass has handed out since the last step."""
        return max((len(current.in_hand) for current in self._open), default=0)

    # What a reader calls

    def next_start(self) -> Place:
        """Where a pass that is opened now would begin."""
        return Place(self.epoch + 1) if self._main else self._place

    def open(self, length: int, order: Any) -> Pass:
        start = self.next_start()
        if self._resumed and start.order not in (None, order):
            raise ReproError(
                f"The sampler of loader {self.name!r} gave another order for epoch {start.epoch} than before the "
                "resume. Make its order depend only on the global generators and on set_epoch(epoch), "
                "not on a counter of its own or on the time."
            )
        self._open.append(Pass(start._replace(order=order), length, start.position, order))
        return self._open[-1]

    def check_thread(self, *, draws_here: bool) -> None:
        """`draws_here` says that fetching uses this process's generators."""
        if self.managed or draws_here:
            self.misuse.check_thread({inbox.thread for inbox in self._owners or inboxes.live})

    def take(self, current: Pass, fingerprints: BatchFingerprints) -> None:
        """A batch is being handed out."""
        if current.void:
            raise ReproError(
                f"This iterator over loader {self.name!r} was started before the loader was moved by "
                "resume(), load_state_dict() or set_epoch(). Make a new one with iter(loader) after that call."
            )
        current.taken += 1
        current.in_hand.append(fingerprints)
        inboxes.report(self, owned=bool(self._owners))
        if current is self._main:
            return
        self._open.remove(current)
        self._open.append(current)
        if self._main is None and self._in_step():
            self._claim(current)
        elif not self.managed and current.taken - current.start.position > 1:
            before = self._before_guess or self._place
            self._claim(current)
            self._before_guess = before

    def close(self, current: Pass, *, exhausted: bool) -> None:
        if current.void:
            return
        self._open.remove(current)
        was_main, in_step = current is self._main, self._in_step()
        if was_main and in_step:
            self._of_closed_passes += current.in_hand
        if was_main or (exhausted and self._main is None and current.start.epoch == self.epoch):
            skipped = self.managed and self._resumed and not was_main and 0 < current.start.position < current.taken
            self._move(Place(current.start.epoch + 1))
            self._just_ended = was_main and not in_step
            if exhausted:
                self._before_guess = None
                self.misuse.ever_exhausted = True
            if skipped:
                self.misuse.resumed_pass_skipped()

    # What a stepper calls

    def adopt(self, owner: Inbox) -> None:
        """From now on, steps show what was trained on. The passes so far were peeks and sanity checks."""
        self.managed = True
        self._owners.add(owner)
        self.misuse.ever_exhausted = False
        if self._before_guess:
            self._jump(self._before_guess)
        self._empty_hands()

    def step_began(self) -> None:
        """The pass that handed out the step's batch becomes the main one."""
        if not (self._main and self._main.in_hand):
            used = next((current for current in reversed(self._open) if current.in_hand), None)
            if used:
                self._claim(used)

    def step_ended(self, step: Step) -> None:
        """Report the step's batches to it, and count them as trained on."""
        self.step_began()
        main, ended, self._just_ended = self._main, self._just_ended, False
        step.batches += filter(None, [*self._of_closed_passes, *(main.in_hand if main else ())])
        self._of_closed_passes = []
        if main and main.in_hand:
            ended = main.taken >= main.length
            self.misuse.trained(len(main.in_hand), first=self._place == main.start, last=ended, managed=self.managed)
            self._place, self._before_guess = main.reached, None
        step.ends_pass |= ended and self.managed
        self._empty_hands()

    # Saving and moving

    def state(self) -> Place:
        """A batch that is in hand, but whose step has not begun, must come again after a resume."""
        current = self._in_use()
        if current and (not self.managed or (current is self._main and self._in_step())):
            return current.reached
        return self._place

    def load(self, place: Place) -> None:
        self._jump(place)
        self._resumed = True

    def set_epoch(self, epoch: int) -> None:
        epoch = check_integer("epoch", epoch, 0)
        if epoch == self.epoch and self._main is None:
            return
        if self._resumed and self.managed and epoch < self.epoch:
            self.misuse.resumed_epoch_dropped(epoch, self.epoch)
        self._jump(Place(epoch))

    def _empty_hands(self) -> None:
        for current in self._open:
            current.in_hand = []

    def _claim(self, current: Pass) -> None:
        self._move(current.start)
        self._main = current
        self._just_ended = False

    def _jump(self, place: Place) -> None:
        for current in self._open:
            current.void = True
        self._open.clear()
        self._before_guess = None
        self._move(place)

    def _move(self, place: Place) -> None:
        self._place, self._main, self._resumed = place, None, False
