"""A loader's epoch and position, and which of its passes count as training."""

from __future__ import annotations

import enum
import sys
import weakref
from collections.abc import Mapping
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


class Ending(enum.Enum):
    """How a pass came to be closed."""

    EXHAUSTED = enum.auto()
    #: Its iterator was let go. `break`, `islice` and an exception in the loop's body all look like this.
    DROPPED = enum.auto()
    RAISED = enum.auto()


class _Left(NamedTuple):
    """A main pass that was dropped before its end."""

    place: Place
    #: `sys.last_value` then. Another one shows that it was an exception, which has since reached a prompt.
    last_error: object
    #: Whether it seems to have been an exception, which the script may since have caught.
    by_exception: bool


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    start: Place
    length: int
    #: The position after the last batch that was handed out.
    taken: int
    #: `Place.order` after that batch.
    order: Any
    #: `steps.begun` as it was opened.
    steps_before: int
    #: Whether an exception has come between its last batch and the next.
    interrupted: bool = False
    #: Whether its iterator seems to have been dropped by an exception.
    by_exception: bool = False
    #: Whether a `run.steps` loop over it has run out since its last batch, as one over an `islice` does.
    limited: bool = False
    #: The batches handed out since the last step ended.
    in_hand: list[BatchFingerprints] = field(default_factory=list)
    #: Whether the loader has since been moved by hand.
    void: bool = False

    @property
    def reached(self) -> Place:
        return Place(self.start.epoch, self.taken, self.order)


class Position:
    """Where a loader stands. Once it is in a run's `state`, finished steps move it.

    Several passes can be open at once, since a peek or an evaluation may run in the middle of training.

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
        #: Whether steps have ever used it, and whether it has since been read through with no step, as to evaluate.
        self._trained = self._evaluated = False
        #: Whole passes with no step since the run started. They count only if this turns out to be no training loader.
        self._uncounted = 0
        self._left: _Left | None = None
        #: The position at which the pass before was left. A loop that limits its epochs leaves each at the same one.
        self._limit: int | None = None
        #: After a resume inside `chain(a, b)`, the epoch that `a` was read in, which the script's loop is still in.
        self.finished_epoch: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owners": None, "_left": None}  # a copy of a loader is in no run's state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _owners=weakref.WeakSet())

    @property
    def epoch(self) -> int:
        self._notice_exception()
        return self._place.epoch

    @property
    def shown_epoch(self) -> int:
        return self.epoch if self.finished_epoch is None else self.finished_epoch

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
        self._notice_exception()
        return Place(self.epoch + 1) if self._main else self._place

    def open(self, length: int, order: Any) -> Pass:
        start = self.next_start()
        if self._resumed and start.order not in (None, order):
            raise ReproError(
                f"The sampler of loader {self.name!r} gave another order for epoch {start.epoch} than before the "
                "resume. Make its order depend only on the global generators and on set_epoch(epoch), "
                "and not on the time. Or accept other results with run.resume(exact=False)."
            )
        self._open.append(Pass(start._replace(order=order), length, start.position, order, steps.begun))
        return self._open[-1]

    def check_thread(self, *, draws_here: bool) -> None:
        """Refuse to be read by a background thread. `draws_here` says that fetching uses this process's generators."""
        if self.managed or draws_here:
            self.misuse.check_thread({inbox.thread for inbox in self._owners or inboxes.live})

    def take(self, current: Pass, fingerprints: BatchFingerprints) -> None:
        """Note that a pass hands out a batch."""
        if current.void:
            raise ReproError(
                f"This iterator over loader {self.name!r} was started before the loader was moved by "
                "resume(), load_state_dict() or set_epoch(). Make a new one with iter(loader) after that call."
            )
        current.taken += 1
        current.interrupted = current.limited = False
        current.in_hand.append(fingerprints)
        inboxes.report(self, owned=bool(self._owners))
        if current is self._main:
            return
        self._open.remove(current)
        self._open.append(current)
        if self._main is None and self._in_step():
            self.claim(current)
        elif not self.managed and current.taken - current.start.position > 1:
            before = self._before_guess or self._place
            self.claim(current)
            self._before_guess = before

    def claim(self, current: Pass) -> None:
        """Make it the main pass."""
        if self._left:
            self._limit = self._left.place.position
        self._move(current.start)
        self._main = current
        self._just_ended = False

    def close(self, current: Pass, ending: Ending) -> None:
        if current.void:
            return
        self._open.remove(current)
        if current is self._main:
            self._close_main(current, ending)
        elif ending is not Ending.EXHAUSTED:
            self.misuse.peeked |= current.taken == current.start.position + 1 and self._main is None
            self.misuse.resumed_passes_dropped += self._resumed and current.start.position > 0
        elif self._main is None and current.start.epoch == self.epoch:
            self._close_untrained(current)

    def _close_main(self, current: Pass, ending: Ending) -> None:
        in_step = self._in_step()
        if in_step:
            self._of_closed_passes += current.in_hand
        reached = current.reached if in_step or not self.managed else self._place
        if ending is Ending.RAISED or (ending is Ending.DROPPED and current.interrupted):
            self._move(reached)
            return
        self._move(Place(current.start.epoch + 1))
        self._just_ended = not in_step
        if self.managed:
            self.misuse.pass_ended(current.start.position, current.taken, current.length)
        if ending is Ending.EXHAUSTED:
            self._before_guess = self._limit = None
            self.misuse.ever_exhausted = self.misuse.just_exhausted = True
        elif current.limited:
            self._limit = reached.position
        elif current.taken < current.length:
            self._left = _Left(reached, getattr(sys, "last_value", None), current.by_exception)

    def _close_untrained(self, current: Pass) -> None:
        """Decide whether a whole pass that no step has used moves the epoch on."""
        self.misuse.ever_exhausted = True
        start, read = current.start, current.taken - current.start.position
        if self.managed and read and current.steps_before == steps.begun and not inboxes.is_fetching():
            if not self._trained and any(inbox.awaits_first_step for inbox in self._owners):
                self._uncounted += 1
                return
            # A loop that skips a short last batch may resume just before it, and then takes no step in this pass.
            skipped_last = start.position > 0 and read == 1 and not self._evaluated
            stuck = start.position > 0 and self.misuse.rest_read_without_a_step(known_habit=self._evaluated)
            if self._trained and not skipped_last and not stuck:
                self._evaluated |= start.position == 0
                return
        self._move(Place(start.epoch + 1))
        self._before_guess = None

    def _notice_exception(self) -> None:
        if self._left and self._left.last_error is not getattr(sys, "last_value", None):
            self.interrupt()

    # What a stepper calls

    def adopt(self, owner: Inbox) -> None:
        """Join a run's `state`. From now on steps show what was trained on, and the passes so far count as peeks."""
        self.managed = True
        self._owners.add(owner)
        self.misuse.ever_exhausted = False
        if self._before_guess:
            self._jump(self._before_guess)
        self._empty_hands()

    def interrupt(self) -> None:
        """Keep the position, because an exception is ending the loop. If the pass was just dropped, undo that."""
        if self._main:
            self._main.interrupted = True
        elif place := self.left_early():
            self._move(place)
            self.misuse.ends.clear()

    def loop_ran_out(self) -> None:
        """Note that a `run.steps` loop has all that it wanted of the pass, so no later exception undoes its end."""
        if self._main:
            self._main.limited = True
        elif self._left:
            self._limit, self._left = self._left.place.position, None

    def count_passes(self) -> None:
        """Move the epoch on by the passes that no step has used.

        By now it is clear that this loader is for evaluation.
        """
        if self._uncounted:
            self._move(Place(self._place.epoch + self._uncounted))

    def left_early(self) -> Place | None:
        """Where the last pass was dropped, unless the one before it was dropped at the same position."""
        return self._left.place if self._left and self._left.place.position != self._limit else None

    def left_by_exception(self) -> bool:
        return self._left is not None and self._left.by_exception and self.left_early() is not None

    def unfinished(self) -> bool:
        """Whether a resume from here would begin in the middle of a pass."""
        return self._place.position > 0 and not (self._main and self._main.length <= self._place.position)

    def began_anew(self) -> bool:
        """Whether the coming step has the first batch of a pass."""
        return self._main is not None and self._main.start.position == 0 and self._place == self._main.start

    def step_began(self) -> None:
        """The pass that handed out the step's batch becomes the main one."""
        self.misuse.step_began(self.unstepped_batches())
        self._claim_batch_in_hand()

    def _claim_batch_in_hand(self) -> None:
        if not (self._main and self._main.in_hand):
            used = next((current for current in reversed(self._open) if current.in_hand), None)
            if used:
                self.claim(used)

    def step_ended(self, step: Step) -> int:
        """Report the step's batches to it, count them as trained on, and return their number."""
        self._claim_batch_in_hand()
        main, ended, self._just_ended = self._main, self._just_ended, False
        used, self._of_closed_passes = [*self._of_closed_passes, *(main.in_hand if main else ())], []
        step.batches += filter(None, used)
        if main and main.in_hand:
            ended = main.taken >= main.length
            self.misuse.trained(len(main.in_hand), first=self._place == main.start, last=ended, managed=self.managed)
            self._place, self._before_guess = main.reached, None
        self._trained |= bool(used)
        step.ends_pass |= ended and self.managed
        self.count_passes()
        self._empty_hands()
        return len(used)

    # Saving and moving

    def state(self) -> Place:
        """The place to save. A batch that was handed out, but whose step has not begun, must come again on resume."""
        current = self._in_use()
        if current and (not self.managed or (current is self._main and self._in_step())):
            return current.reached
        return self._place

    def load(self, place: Place) -> None:
        self._jump(place)
        self._resumed = True
        self._trained |= place.position > 0

    def habits(self) -> dict[str, Any]:
        """What has been learnt of the script's loop, which a resumed run could not learn in time."""
        limit = self._left.place.position if self._left else self._limit
        return {"trained": self._trained, "evaluated": self._evaluated, "limit": limit, "ends": list(self.misuse.ends)}

    def load_habits(self, habits: Mapping[str, Any]) -> None:
        self._trained, self._evaluated, self._limit = habits["trained"], habits["evaluated"], habits["limit"]
        self.misuse.ends = list(habits["ends"])

    def set_epoch(self, epoch: int) -> None:
        epoch = check_integer("epoch", epoch, 0)
        if epoch == self.shown_epoch and self._main is None:
            self._uncounted = 0
            return
        if self._resumed and self.managed and epoch < self.epoch:
            self.misuse.resumed_epoch_dropped(epoch, self.epoch)
        self._jump(Place(epoch))

    def _empty_hands(self) -> None:
        for current in self._open:
            current.in_hand = []

    def _jump(self, place: Place) -> None:
        """Go to a place, and make all open iterators invalid."""
        for current in self._open:
            current.void = True
        self._open.clear()
        self._before_guess = None
        self._move(place)

    def _move(self, place: Place) -> None:
        self._place, self._main, self._left, self.finished_epoch = place, None, None, None
        self._resumed, self._uncounted = False, 0
