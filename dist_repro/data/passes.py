"""Decides which passes over a loader are training, and so move its position.

A script does not say why it reads a loader. It may peek, evaluate or train, and it may leave a pass by `break` or by an
exception. So this is inferred from the steps that are taken meanwhile.

A pass is one iteration over a loader. In a run, the loader:

- moves to the next epoch after a pass that is trained on, also one that is left by `break`, `islice` or `zip`;
- stays after its last finished step if an exception ends the pass;
- does not move for a pass without steps, such as a peek, or for a pass before the `Run` is made;
- moves to the next epoch after each pass if steps never use it, as with a validation loader.

Without a run there are no steps to go by, so any pass of two or more batches counts as training.
"""

from __future__ import annotations

import enum
import sys
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Protocol, TypedDict

from dist_repro.data.position import Position
from dist_repro.data.read_ahead import ReadAhead
from dist_repro.errors import ReproError, check_integer, warn
from dist_repro.process import steps
from dist_repro.process.steps import BatchFingerprints, Progress, Step

PREFETCH_SAFELY = "Iterate over the loader itself, and prefetch with num_workers and pin_memory."


class Ending(enum.Enum):
    """How a pass came to be closed."""

    EXHAUSTED = enum.auto()
    #: Its iterator was let go. `break`, `islice` and an exception in the loop's body all look like this.
    DROPPED = enum.auto()
    RAISED = enum.auto()


class _Left(NamedTuple):
    """A main pass that was dropped before its end."""

    position: Position
    #: `sys.last_value` then. Another one shows that it was an exception, which has since reached a prompt.
    last_error: object
    #: Whether it seems to have been an exception, which the script may since have caught.
    by_exception: bool


@dataclass(eq=False)
class Pass:
    """One iteration over a loader."""

    start: Position
    length: int
    #: The position after the last batch that was handed out.
    taken: int
    #: `Position.order` after that batch.
    order: Any
    #: `steps.begun` as it was opened.
    steps_before: int
    #: `order` before that batch, since a reader sets it before the batch is handed out.
    order_before: Any = None
    #: Whether an exception has come between its last batch and the next.
    interrupted: bool = False
    #: Whether its iterator seems to have been dropped by an exception.
    by_exception: bool = False
    #: Whether a `run.steps` loop over it has run out since its last batch, as one over an `islice` does.
    limited: bool = False
    #: The batches handed out since the last step ended.
    in_hand: list[BatchFingerprints] = field(default_factory=list)
    #: The position before each of those, where `ReadAhead` needs it.
    starts: list[Position] = field(default_factory=list)
    #: Whether the loader has since been moved by hand.
    void: bool = False

    @property
    def reached(self) -> Position:
        return Position(self.start.epoch, self.taken, self.order)


class History(TypedDict):
    """What has been learnt of the script's loop, which a resumed run could not learn in time. It is saved."""

    trained: bool
    evaluated: bool
    limit: int | None


class Consumer(Protocol):
    """A run whose steps use batches."""

    progress: Progress
    #: Whether it needs the batches' fingerprints.
    traced: bool
    #: The thread that takes its steps.
    thread: int
    #: Whether it has resumed, and has taken no step since.
    awaits_first_step: bool

    def receive(self, passes: Passes) -> None:
        """The loader has handed out a batch for the coming step."""


#: All runs. A loader that is in no run's `state` does not know which of them will use its batch.
consumers: weakref.WeakSet[Consumer] = weakref.WeakSet()
#: Such loaders, when they have handed out a batch. The next step of any run takes it.
unclaimed: weakref.WeakSet[Passes] = weakref.WeakSet()
#: The runs whose `run.steps` loops are fetching an item, with the innermost last.
fetching: list[Consumer] = []


class Passes:
    """The passes over one loader, and its position. Once it is in a run's `state`, finished steps move that.

    Several passes can be open at once, since a peek or an evaluation may run in the middle of training.

    At most one, the main pass, is being trained on. It alone has a say in what a checkpoint stores.
    """

    def __init__(self, name: str, *, shuffled: bool) -> None:
        self.name, self.shuffled = name, shuffled
        self.reader: Callable[[], Any] = lambda: None
        self.ahead = ReadAhead()
        #: How its batches have turned out to differ from the saved run's. A run takes these.
        self.problems: list[str] = []
        #: Whether the loader has been in a `Run`'s state.
        self.managed = False
        self._owners: weakref.WeakSet[Consumer] = weakref.WeakSet()
        #: The thread that takes its latest owner's steps.
        self._thread: int | None = None
        #: The position that steps have reached.
        self._position = Position((steps.epoch or 0) * shuffled)
        self._open: list[Pass] = []
        self._main: Pass | None = None
        #: Without a `Run`, we guess that reading two batches means training. This is the position from before those
        #: guesses, so that `adopt` can undo them.
        self._before_guess: Position | None = None
        #: Whether the main pass was closed between steps, as by a wrapper that reads ahead.
        self._just_ended = False
        #: Whether the position has been loaded, and has not moved to another pass since.
        self.resumed = False
        #: Batches of the step in progress whose pass has been closed.
        self._of_closed_passes: list[BatchFingerprints] = []
        self._of_exhausted_pass: list[Position] = []
        #: Whether steps have ever used it, and whether it has since been read through with no step, as to evaluate.
        self._trained = self._evaluated = False
        #: Whether a step of this launch has used a batch of a main pass.
        self.ever_stepped = False
        #: Whether the rest of the resumed epoch has been read since the last step.
        self._rest_was_read = False
        #: Whether one batch has been read since the last step, and its pass dropped.
        self.peeked = False
        #: Whether the script is running code a second time, on its way back to a save. That does not move the loader.
        self.is_held = False
        #: Whether a resumed script is yet to read it. A generator that calls `set_epoch` has lost its count until then.
        self._keeps_epoch = False
        #: Whole passes with no step since the run started. They count only if this turns out to be no training loader.
        self._uncounted = 0
        self._left: _Left | None = None
        #: The position at which the pass before was left. A loop that limits its epochs leaves each at the same one.
        self._limit: int | None = None
        #: After a resume inside `chain(a, b)`, the epoch that `a` was read in, which the script's loop is still in.
        self.finished_epoch: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a loader is in no run's state.
        return {**vars(self), "_owners": None, "_left": None, "reader": None, "ahead": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _owners=weakref.WeakSet(), reader=lambda: None, ahead=ReadAhead())

    @property
    def epoch(self) -> int:
        self._notice_exception()
        return self._position.epoch

    @property
    def shown_epoch(self) -> int:
        return self.epoch if self.finished_epoch is None else self.finished_epoch

    @property
    def taken(self) -> int:
        current = self._in_use()
        return current.taken if current else self._position.batches

    @property
    def training(self) -> bool:
        """Whether a main pass is open."""
        return self._main is not None

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    @property
    def is_trained_on(self) -> bool:
        return self._trained

    @property
    def traced(self) -> bool:
        """Whether its batches need fingerprints."""
        return any(run.traced for run in self._owners or consumers)

    def may_feed(self, run: Consumer) -> bool:
        return not self._owners or run in self._owners

    def _in_use(self) -> Pass | None:
        return self._main or (self._open[-1] if self._open else None)

    def _in_step(self) -> bool:
        return any(run.progress.step for run in self._owners) if self._owners else steps.current() is not None

    def at_end(self) -> bool:
        """Whether the batch in hand is the last of its pass, or the pass is over."""
        current = self._in_use()
        return current is None or current.taken >= current.length

    def unstepped_batches(self) -> int:
        """The most batches that an open pass has handed out since the last step."""
        return max((len(current.in_hand) for current in self._open), default=0)

    # What a reader calls

    def next_start(self) -> Position:
        """Where a pass that is opened now would begin."""
        self._notice_exception()
        return self._position.next_epoch() if self._main else self._position

    def open(self, length: int, order: Any) -> Pass:
        start = self.next_start()
        if self.resumed and start.order not in (None, order):
            raise ReproError(
                f"The sampler of loader {self.name!r} gave another order for epoch {start.epoch} than before the "
                "resume. Make its order depend only on the global generators and on set_epoch(epoch), "
                "and not on the time. Or accept other results with run.resume(exact=False)."
            )
        if self._main is None:
            self.ahead.pass_opened()
        self._open.append(Pass(start._replace(order=order), length, start.batches, order, steps.begun, order))
        return self._open[-1]

    def check_thread(self, *, draws_here: bool) -> None:
        """Refuse to be read by a background thread. `draws_here` says that fetching uses this process's generators."""
        if not (self.managed or draws_here):
            return
        if threading.get_ident() == self._thread:
            return
        stepping = {run.thread for run in self._owners or consumers}
        if stepping and threading.get_ident() not in stepping:
            raise ReproError(
                f"Loader {self.name!r} is being read by a background thread, as a prefetching wrapper does, "
                f"so its position and its random draws would depend on timing. {PREFETCH_SAFELY}"
            )

    def take(self, current: Pass, fingerprints: BatchFingerprints) -> None:
        """Note that a pass hands out a batch."""
        if current.void:
            raise ReproError(
                f"This iterator over loader {self.name!r} was started before the loader was moved by "
                "resume(), load_state_dict() or set_epoch(). Make a new one with iter(loader) after that call."
            )
        if self.ahead.is_following and self.managed and self._main in (None, current):
            current.starts.append(current.reached._replace(order=current.order_before))
            self.ahead.handed_out()
        current.taken, current.order_before = current.taken + 1, current.order
        current.interrupted = current.limited = self._keeps_epoch = False
        current.in_hand.append(fingerprints)
        self._announce_batch()
        if current is self._main:
            return
        self._open.remove(current)
        self._open.append(current)
        if self._main is None and self._in_step():
            self.claim(current)
        elif not self.managed and current.taken - current.start.batches > 1:
            before = self._before_guess or self._position
            self.claim(current)
            self._before_guess = before

    def _announce_batch(self) -> None:
        if fetching:
            fetching[-1].receive(self)
        elif not self._owners:
            unclaimed.add(self)

    def claim(self, current: Pass) -> None:
        """Make it the main pass."""
        if self._left:
            self._limit = self._left.position.batches
        self._move(current.start)
        self._main = current
        self._just_ended = False

    def close(self, current: Pass, ending: Ending) -> None:
        if current.void:
            return
        self._open.remove(current)
        if current is self._main:
            self._close_main(current, ending)
            return
        self.peeked |= ending is not Ending.EXHAUSTED and current.taken == current.start.batches + 1 and not self._main
        if ending is Ending.EXHAUSTED and self._main is None and current.start.epoch == self.epoch:
            self._close_untrained(current)

    def _close_main(self, current: Pass, ending: Ending) -> None:
        in_step = self._in_step()
        if in_step:
            self._of_closed_passes += current.in_hand
        reached = current.reached if in_step or not self.managed else self._position
        if ending is Ending.RAISED or (ending is Ending.DROPPED and current.interrupted):
            self._move(reached)
            return
        self._move(current.start.next_epoch())
        if ending is Ending.EXHAUSTED:
            self._of_exhausted_pass = current.starts
        else:
            self.ahead.restart()
        self._just_ended = not in_step
        if ending is Ending.EXHAUSTED:
            self._limit = None
        elif current.limited:
            self._limit = reached.batches
        elif current.taken < current.length:
            self._left = _Left(reached, getattr(sys, "last_value", None), current.by_exception)

    def _close_untrained(self, current: Pass) -> None:
        """Decide whether a whole pass that no step has used moves the epoch on."""
        start, read = current.start, current.taken - current.start.batches
        if self.is_held:
            return
        if self.managed and read and current.steps_before == steps.begun and not fetching:
            if not self._trained and any(run.awaits_first_step for run in self._owners):
                self._uncounted += 1
                return
            # A loop that skips a short last batch may resume just before it, and then takes no step in this pass.
            skipped_last = start.batches > 0 and read == 1 and not self._evaluated
            stuck = start.batches > 0 and self._waits_for_next_epoch()
            if self._trained and not skipped_last and not stuck:
                self._evaluated |= start.batches == 0
                return
        if not self.managed:
            self._before_guess = self._before_guess or start
        self._move(start.next_epoch())

    def _waits_for_next_epoch(self) -> bool:
        """Note that the rest of the resumed epoch was read with no step, and return whether it is the second time."""
        waits, self._rest_was_read = self._rest_was_read and not self._evaluated, True
        return waits

    def _notice_exception(self) -> None:
        if self._left and self._left.last_error is not getattr(sys, "last_value", None):
            self.interrupt()

    # What a run calls

    def adopt(self, owner: Consumer) -> None:
        """Join a run's `state`. From now on steps show what was trained on, and the passes so far count as peeks."""
        self.managed = True
        self._owners.add(owner)
        self._thread = owner.thread
        if self._before_guess:
            self._jump(self._before_guess)
        self._empty_hands()

    def interrupt(self) -> None:
        """Keep the position, because an exception is ending the loop. If the pass was just dropped, undo that."""
        if self._main:
            self._main.interrupted = True
        elif position := self.left_early():
            self._move(position)

    def loop_ran_out(self) -> None:
        """Note that a `run.steps` loop has all that it wanted of the pass, so no later exception undoes its end."""
        if self._main:
            self._main.limited = True
        elif self._left:
            self._limit, self._left = self._left.position.batches, None

    def count_passes(self) -> None:
        """Move the epoch on by the passes that no step has used.

        By now it is clear that this loader is for evaluation.
        """
        if self._uncounted:
            self._move(Position(self._position.epoch + self._uncounted))

    def left_early(self) -> Position | None:
        """Where the last pass was dropped, unless the one before it was dropped at the same position."""
        return self._left.position if self._left and self._left.position.batches != self._limit else None

    def left_by_exception(self) -> bool:
        return self._left is not None and self._left.by_exception and self.left_early() is not None

    def unfinished(self) -> bool:
        """Whether a resume from here would begin in the middle of a pass."""
        return self._position.batches > 0 and not (self._main and self._main.length <= self._position.batches)

    def began_anew(self) -> bool:
        """Whether the coming step has the first batch of a pass."""
        return self._main is not None and self._main.start.batches == 0 and self._position == self._main.start

    def claim_batch_in_hand(self) -> None:
        """Make the pass that has handed out the step's batch the main one."""
        if not (self._main and self._main.in_hand):
            used = next((current for current in reversed(self._open) if current.in_hand), None)
            if used:
                self.claim(used)

    def step_ended(self, step: Step) -> int:
        """Report the step's batches to it, count them as trained on, and return their number."""
        if not (self._open or self._just_ended or self._of_closed_passes or self._uncounted or self.ahead.held):
            return 0
        self.claim_batch_in_hand()
        main, ended, self._just_ended = self._main, self._just_ended, False
        used, self._of_closed_passes = [*self._of_closed_passes, *(main.in_hand if main else ())], []
        reported, is_draining = list(filter(None, used)), bool(self.ahead.held and not used)
        if self.ahead.is_following and step.of_script:
            self.ahead.step_ended(self._starts())
            # A wrapper that is built anew may need more batches to begin with than are left.
            step.postpones_save |= self.ahead.is_unsure or (is_draining and self.ahead.held > 0)
            if is_draining or self.ahead.is_unsure:
                reported = [{}]  # what a wrapper fetches for such a step depends on where the job has resumed
        step.batches += reported
        if main and main.in_hand:
            ended = main.taken >= main.length
            self.ever_stepped, self._rest_was_read = True, False
            self._position, self._before_guess = main.reached, None
        self._trained |= bool(used)
        step.ends_pass |= (ended or is_draining) and self.managed and not self.ahead.held
        self.count_passes()
        self._empty_hands()
        return len(used)

    # Saving and moving

    def _starts(self) -> list[Position]:
        return [*self._of_exhausted_pass, *(self._main.starts if self._main else ())]

    def position(self, *, of_steps: bool = False) -> Position:
        """The position to save. A batch that was handed out for a step that has not begun must come again.

        Outside a run's `state` that is so only with `of_steps`.
        """
        if self.ahead.held and (unused := self.ahead.position(self._starts(), in_step=self._in_step())):
            return unused
        current = self._in_use()
        if current and (not (self.managed or of_steps) or (current is self._main and self._in_step())):
            return current.reached
        return self._position

    def load(self, position: Position) -> None:
        self._jump(position)
        self.resumed, self.is_held = True, False
        self._trained |= position.batches > 0

    def history(self) -> History:
        limit = self._left.position.batches if self._left else self._limit
        return History(trained=self._trained, evaluated=self._evaluated, limit=limit)

    def load_history(self, history: History) -> None:
        self._trained, self._evaluated, self._limit = history["trained"], history["evaluated"], history["limit"]

    def hold(self, *, is_on_the_way: bool, rewind: bool) -> None:
        """Stay in place until `put_back`. With `rewind`, give the last whole pass again, as for `list(loader)`."""
        self.is_held, self._keeps_epoch = is_on_the_way, True
        if is_on_the_way and rewind and self._position.epoch:
            self._jump(Position(self._position.epoch - 1))

    def put_back(self, position: Position) -> None:
        """Forget the passes that no step has used since the loader stood there."""
        self._uncounted = 0
        if not self._open and self._position != position:
            self.load(position)

    def set_epoch(self, epoch: int) -> None:
        epoch = check_integer("epoch", epoch, 0)
        is_stale = self._keeps_epoch and epoch < self.epoch
        if self.is_held or is_stale or (epoch == self.shown_epoch and self._main is None):
            self._uncounted = 0
            return
        if self.resumed and self.managed and epoch < self.epoch:
            warn(
                f"set_epoch({epoch}) drops the resumed position of loader {self.name!r} in epoch {self.epoch}, so data "
                "repeats. Loop with `for epoch in run.epochs(total)`."
            )
        self._jump(Position(epoch))

    def _empty_hands(self) -> None:
        self._of_exhausted_pass = []
        for current in self._open:
            current.in_hand, current.starts = [], []

    def _jump(self, position: Position) -> None:
        """Go to a position, and make all open iterators invalid."""
        for current in self._open:
            current.void = True
        self._open.clear()
        self.ahead.restart()
        self._before_guess = None
        self._move(position)

    def _move(self, position: Position) -> None:
        self._position, self._main, self._left, self.finished_epoch = position, None, None, None
        self.resumed, self._uncounted = False, 0
