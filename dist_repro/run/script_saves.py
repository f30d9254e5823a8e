"""Saves at a moment that the script chooses, and whether training may go on from them.

Such a save may hold weights that are about to be swapped out again, or half a step. It is written all the same, but in
doubt. What the script does next then clears the doubt, or leads to another save.

These saves are in doubt, and go into `extra-step-*`:

- One with other weights than the last step left, since they may be swapped out again.
- One after a caught exception, or after a `break` before the update, since the step may be half done.
- One after a `step(save=False)`, since gradients may be accumulating where we cannot see them.
- One before code in the loop's body that changes something, which a resume would skip.
- One after an exception between steps has ended the epoch, or by `close` after a `break` has. A resume would skip the
  rest of the epoch.
- One by `close` after going back to an older checkpoint. Looking at old steps must not set the later ones aside.
- One made as an error stops the run, which keeps what the run had reached.

If training goes on, an ordinary checkpoint is added as the next step begins. If half a step is all that a run has
saved, `resume` raises.

A save inside a step counts the step as done, and is made again when the step ends. A resume goes on from the first of
the two only if the script leaves right after it, and then it warns. After a save that follows an epoch's last batch
inside the inner loop, the resumed job enters that epoch and gets no batch, so the code after that loop runs once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.store import Saved
from dist_repro.errors import ReproError
from dist_repro.process.steps import Exit, Outcome, Step
from dist_repro.run.checkpointer import Checkpointer, Order
from dist_repro.run.core import RunCore
from dist_repro.run.doubts import Doubt, SwappedWeights
from dist_repro.run.loop_place import SavedPlace
from dist_repro.run.moments import ScriptState
from dist_repro.run.save_policy import Save
from dist_repro.run.tracer import Moment

#: Writes a checkpoint between two steps, perhaps in the background.
Write = Callable[[Order, SavedPlace, ScriptState, bool], Saved]


class _InDoubt(NamedTuple):
    """A save since the last step that training does not go on from."""

    saved: Saved
    doubt: Doubt
    #: If it holds other weights than the step left, their `SwappedWeights.reading`.
    weights: str | None


class _Inside(NamedTuple):
    """A save inside the step in progress."""

    saved: Saved
    tags: Sequence[str]
    #: Its `SwappedWeights.reading`, and whether that is another than the step began with.
    weights: str
    changed: bool


class ScriptSaves:
    """Its methods are collective."""

    def __init__(self, core: RunCore, checkpointer: Checkpointer) -> None:
        self._core, self._checkpointer = core, checkpointer
        self.weights = SwappedWeights(core.registry)
        self.restart()

    def restart(self) -> None:
        #: The steps done at this launch's last save that training can go on from.
        self._saved_at: int | None = None
        self._in_doubt: _InDoubt | None = None
        self._inside: list[_Inside] = []
        #: Whether the script has saved inside its last step, and then left that by `break`.
        self._saved_and_broke = False

    def note_saved(self, steps_done: int, *, by_hand: bool) -> None:
        """Call it for every save that training can go on from."""
        self._saved_at = steps_done
        self._core.policy.saved()
        self._core.supervisor.saved(steps_done, by_hand=by_hand)

    # Inside a step

    def inside_step(self, tags: Sequence[str]) -> Saved:
        done = self._core.progress.steps_done + 1
        order = Order(done, tags, manifests.INSIDE_STEP, asked=True, by_hand=True)
        self._core.differences.meet("run.save()")
        saved, _, refusal = self._checkpointer.save(order, *self._core.guide.record(Moment.BY_HAND, is_last=True))
        if refusal:
            raise refusal
        weights = self.weights.reading()
        self._inside.append(_Inside(saved, tags, weights, self.weights.are_swapped(weights)))
        self._core.supervisor.saved(done, by_hand=True)
        return saved

    def step_ended(self, step: Step) -> None:
        self.weights.mark()
        saves, self._inside = self._inside, []
        if saves and step.outcome is Outcome.FINISHED:
            self._have_saved_again(saves)
        elif saves and self._core.doubts.was_left_on_purpose(step) and saves[-1].weights == self.weights.reading():
            # That save is all there is of this step. Nothing is sent, since it may have been left on one rank only.
            self._checkpointer.promote(saves[-1].saved)
            self._saved_at, self._saved_and_broke = saves[-1].saved.step, step.exit is Exit.BREAK

    def _have_saved_again(self, saves: list[_Inside]) -> None:
        """Weights that the step neither began nor ended with were swapped in. Those stay, and keep their tags."""

        def swapped() -> list[bool]:
            now = self.weights.reading()
            return [save.changed and save.weights != now for save in saves]

        cluster, call = self._core.cluster, "the end of a step with run.save()"
        found = cluster.agree(call, swapped, lambda by_rank: list(map(any, zip(*by_rank))))
        if found[-1] and not saves[-1].tags:
            cluster.together(call, lambda: self._checkpointer.keep_as_extra(saves[-1].saved))
        self._core.policy.saved_inside_step(tag for save, was in zip(saves, found) if not was for tag in save.tags)

    # Between steps

    def between_steps(self, call: str, order: Order, write: Write, *, background: bool = False) -> Saved:
        readings: list[str] = []
        recorded: list[tuple[SavedPlace, ScriptState]] = []

        def look() -> list[Any]:
            recorded.append(self._core.guide.record(Moment.BY_HAND))
            readings.append(self.weights.reading())
            asked = order.asked or self._core.policy.pending is not None
            doubt = self._core.doubts.between_steps(asked=asked)
            if self._core.guide.would_skip_code(recorded[0][1]):
                doubt = doubt if doubt and not doubt.may_pass else Doubt(manifests.BETWEEN_STEPS, may_pass=False)
            # A script that only looks at a few old steps must not set the run's later checkpoints aside by closing.
            if not asked and self._checkpointer.superseded():
                doubt = Doubt(manifests.WENT_BACK, may_pass=False)
            return [self._core.progress.steps_done, doubt, self.weights.are_swapped(readings[0])]

        def settle(by_rank: list[Any]) -> list[Any]:
            steps, doubts, swapped = zip(*by_rank)
            # Under DDP's `join`, ranks may end on different steps. A save that the script asks for is refused then.
            if len(set(steps)) > 1 and not order.asked:
                return [max(steps), Doubt(manifests.CUT_SHORT, may_pass=False), any(swapped)]
            return [None, next(filter(None, doubts), None), any(swapped)]

        step, fields, swapped = self._core.cluster.agree(call, look, settle)
        if not fields and not swapped:
            self._in_doubt = None
            return write(order, *recorded[0], background)
        doubt = Doubt(*fields) if fields else Doubt(manifests.SWAPPED, may_pass=True)
        saved = write(order._replace(step=step, doubt=doubt.reason), *recorded[0], background)
        self._in_doubt = _InDoubt(saved, doubt, readings[0] if swapped else None)
        return saved

    def awaits_rest_of_body(self) -> bool:
        return self._in_doubt is not None and self._in_doubt.doubt.reason == manifests.BETWEEN_STEPS

    def _still_holds(self, call: str, save: _InDoubt) -> bool:
        """Whether the script has kept the weights that it saved, as opposed to swapping them out again."""
        cluster = self._core.cluster
        return save.weights is None or bool(cluster.agree(call, lambda: save.weights == self.weights.reading(), all))

    def step_begins(self) -> None:
        """See to it that there will be a checkpoint to go on from."""
        save, self._in_doubt = self._in_doubt, None
        broke, self._saved_and_broke = self._saved_and_broke, False
        if broke:  # that has ended an epoch, and not the job
            self._save_now()
        elif save is not None:
            self._settle(save)

    def _settle(self, save: _InDoubt) -> None:
        core, call = self._core, "run.step()"
        if save.doubt.may_pass and self._still_holds(call, save):
            self._checkpointer.finish()
            core.cluster.together(call, lambda: self._checkpointer.promote(save.saved))
            self.note_saved(save.saved.step, by_hand=True)
        elif core.progress.last and not core.progress.last.may_save:
            core.policy.request()
        elif self._saved_at != save.saved.step or save.doubt.reason == manifests.BETWEEN_STEPS:
            self._save_now()

    def _save_now(self) -> None:
        self._core.policy.defer(self._core.policy.pending or Save())

    # At the end

    def last_step(self, call: str, write: Write) -> None:
        """Save the last step, unless that has been done, or the step is known to be half of one."""
        core, done = self._core, self._core.progress.steps_done
        unsaved = self._saved_at != done or core.policy.deferred()
        if core.progress.last is None or not unsaved or self._core.doubts.step_has_failed():
            return
        if not core.cluster.transport.is_open():
            raise ReproError(
                f"The ranks are no longer connected, so step {done} cannot be saved. Call run.close() before shutting "
                "the backend down."
            )
        if self._in_doubt is None or self.awaits_rest_of_body() or not self._still_holds(call, self._in_doubt):
            self.between_steps(call, Order(tags=(core.policy.pending or Save()).tags), write)
