"""Where the script's loop stands, beyond the count of steps and the loaders' positions.

A checkpoint records it, so that a resumed `run.steps` loop can go on there. Where a save leaves open what the script
meant, the checkpoint holds a doubt. A resume warns of that only if the trace cannot settle it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from dist_repro.errors import warn
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run import wrappers
from dist_repro.run.loop_counters import Counters
from dist_repro.run.parts import Parts
from dist_repro.run.resume_watch import ResumeWatch
from dist_repro.run.schedule_gaps import ScheduleGaps
from dist_repro.run.update_period import UpdatePeriod

_TIME_LIMIT = "To end a job early, call run.stop(), which saves where the loop stands."
_REORDERED = (
    "run.steps() was given other items, or another order of them, than the loop in which the checkpoint was saved, so "
    "this resume is not exact. If the script shuffles them, seed that by the epoch, as in "
    "np.random.default_rng(dist_repro.derive_seed('order', epoch)), or use dist_repro.torch.DataLoader."
)


class Loop:
    """One `run.steps` loop over an iterable."""

    def __init__(self, part: wrappers.Part) -> None:
        self._part: wrappers.Part | None = part
        self._description: wrappers.Description = {}
        self.positions = [one.reader.position for one in part.all_parts() if isinstance(one, wrappers.LoaderPart)]
        #: Its items that steps have used in this process.
        self.taken = 0
        #: Whether it goes on from a checkpoint, and whether it has ended.
        self.resumed = self.ended = False

    def describe(self) -> wrappers.Description:
        return self._part.describe() if self._part else self._description

    def is_used_up(self, taken: int) -> bool:
        """Whether so many items are all that is left of a loop that has no loader to say which epoch it is in."""
        found = self.describe()
        return not self.positions and found["length"] is not None and found["skipped"] + taken >= found["length"]

    def let_go(self) -> None:
        """Drop the parts and keep their description. They hold the loaders' iterators, which must close now."""
        self._description, self._part = self.describe(), None


class LoopPlace(Observer):
    """Records where the script's loop stands, takes a resumed loop there, and warns if the script goes elsewhere."""

    def __init__(self, parts: Parts) -> None:
        self._parts: Parts = weakref.proxy(parts)
        self.restart({}, exact=True)

    def restart(self, saved: Mapping[str, Any], *, exact: bool) -> None:
        """Go on from what `record` returned."""
        #: What the checkpoint held, until the first step has ended.
        self._saved = dict(saved)
        self._exact = exact
        self._loop: Loop | None = None
        self._entering: Loop | None = None
        #: Whether a `run.steps` loop is about to begin a step, and whether the last step was one of such a loop.
        self._announced = self._in_steps_loop = False
        #: Loops over no loader of ours that have begun. They stand for epochs.
        self._loops: int = saved.get("loops", 0)
        self._epochs, self._steps = (Counters(unit, saved.get(unit) if exact else None) for unit in ("epoch", "step"))
        self._steps_begun = 0
        #: In a loop that goes on in its middle: what training had changed in counters and metrics.
        self._moved_on = self._parts.registry.moved_on() if exact and (saved.get("loop") or {}).get("taken") else []
        self._updates = UpdatePeriod(saved.get("updates", {}) if exact else {})
        #: Whether a step has ever passed over a loader that was in the middle of a pass.
        self._alternates: bool = saved.get("alternates", False)
        self._reading: list[str] = saved.get("reading", [])
        #: What every finished step has done.
        self._usual_work: set[str] | None = None
        self.gaps = ScheduleGaps(self._parts.registry.entries, saved.get("gaps", {}) if exact else {})
        self._doubted = False
        #: Whether a step has ended, and no other has begun.
        self._after_step = False
        self._watch: ResumeWatch | None = None
        if (loop := saved.get("loop")) and not loop["ended"]:
            finished = dict(wrappers.finished_loaders(loop["parts"]))
            for position in self._parts.stepper.inbox.own:
                position.finished_epoch = finished.get(position.name)

    def watch_resume(self, call: str) -> None:
        """Collective. Call it after an exact resume, once the tracer has started."""
        parts = self._parts
        # Rank 0 decides, since it alone warns and all ranks must read the state alike.
        if not parts.cluster.agree(call, parts.tracer.has_record, lambda by_rank: by_rank[0]):
            self._watch = ResumeWatch(parts.registry, self._saved, self.gaps, speaks=parts.job.rank == 0)

    # What a `run.steps` loop calls

    def open_loop(self, over: Any) -> tuple[Loop, Iterator[Any]]:
        """Begin a loop and return its items. If it is the loop that was saved, they go on from where that stood."""
        part = wrappers.take_apart(over)
        loop, saved = Loop(part), self._saved.get("loop")
        if not saved or part.length == 0 or not part.resembles(saved["parts"]):
            return loop, iter(part.fresh())
        del self._saved["loop"]
        if not saved["ended"]:
            loop.resumed, self._loop = True, loop
            if self._watch:
                self._watch.loop_resumed(loop.positions)
            items = iter(part.resumed(saved["parts"], saved["taken"]))
            wrappers.reopen_passes(part)
            # Only rank 0 is sure to have its own record: `run.state_dict()` gives one rank's to all.
            if self._exact and self._parts.job.rank == 0 and any(one.reordered for one in part.all_parts()):
                warn(_REORDERED)
            return loop, items
        # Released scripts begin a new epoch here. After only one loop, the job may just as well have finished.
        alike = all(loop.describe()[key] == saved["parts"][key] for key in ("settings", "length"))
        if self._loops == 1 and alike and part.length is not None and not loop.positions:
            self._saved["doubts"] = [
                *self._saved.get("doubts", ()),
                f"The saved run had ended its only run.steps() loop after {saved['taken']} items, and this one begins "
                "again with the first. If that is a new epoch, all is well. To train up to a number of steps, loop "
                f"with `for step in run.steps(total)`. {_TIME_LIMIT}",
            ]
        return loop, iter(part.fresh())

    def enter(self, loop: Loop | None) -> None:
        """The next step is for an item of this loop."""
        self._entering, self._announced = loop, True

    def end(self, loop: Loop | None, *, exhausted: bool) -> None:
        if loop is not None:
            loop.ended = True
            if exhausted:
                for position in loop.positions:
                    position.loop_ran_out()

    # What the stepper calls

    def before_step(self, step: Step) -> None:
        loop, self._entering = self._entering, None
        self._in_steps_loop, self._announced = self._announced, False
        if loop is not None and loop is not self._loop and not loop.positions and not (loop.resumed or loop.taken):
            self._loops += 1
        anew = any(position.began_anew() for position in self._parts.stepper.inbox.own)
        if self._watch:
            self._watch.step_begins(new_epoch=anew or loop is not self._loop)
        self._loop, self._after_step = loop, False
        if anew:
            self.gaps.pass_ended()
        self.gaps.end(check_resume=not self._parts.tracer.has_record())
        if self._doubted:
            self._doubted = False
            self._parts.tracer.note_continuation(step.number)
        self._look_at_counters(step, loop)
        if self._moved_on:
            self._check_for_resets(loop)
        self.raise_saved_doubts()

    def _look_at_counters(self, step: Step, loop: Loop | None) -> None:
        self._steps_begun += 1
        training = [position for position in self._parts.stepper.inbox.own if position.training]
        if training or (loop is not None and not loop.positions):
            self._epochs.look(min(position.epoch for position in training) if training else self._loops - 1)
        # Only where an epoch begins can a count of steps be told from a count of batches, which may start again.
        telling = any(position.began_anew() for position in training) if training else self._steps_begun == 2
        if not self._in_steps_loop and (self._steps_begun == 1 or telling):
            self._steps.look(step.number, quiet=self._epochs.found_any())

    def _check_for_resets(self, loop: Loop | None) -> None:
        """Warn of counters and metrics that the script has reset between the resume and its first step."""
        moved_on, self._moved_on = self._moved_on, []
        if loop is not None and loop.resumed:
            still = self._parts.registry.moved_on()
            if reset := [name for name in moved_on if name not in still]:
                if self._watch:
                    self._watch.reset_was_told()
                warn(
                    f"The script has reset {', '.join(reset[:3])} since run.resume(), so the resumed epoch lacks the "
                    "steps before the save. Reset it after the inner loop, and not before it."
                )

    def raise_saved_doubts(self) -> None:
        """Warn of the checkpoint's doubts. The resume itself does not, because a script may only want the weights."""
        if "doubts" in self._saved:
            self._raise_doubts(self._saved.pop("doubts"))

    def count(self, step: Step) -> None:
        """Note what a step has read and done. Call it as the step ends, before any save."""
        if step.outcome is Outcome.RAISED:
            return
        if self._loop is not None:
            self._loop.taken += 1
        if step.outcome is Outcome.FINISHED:
            self._usual_work = step.work if self._usual_work is None else self._usual_work & step.work
            self._updates.count(step)
        self.gaps.begin(ends_pass=step.ends_pass)
        inbox = self._parts.stepper.inbox
        self._after_step = True
        if self._watch:
            self._watch.step_ended(inbox.used)
        used = [position.name for position in inbox.used]
        if self._reading and not set(self._reading) & set(used):
            known = self._alternates or (self._loop and self._loop.resumed) or self._parts.tracer.has_record()
            if "reading" in self._saved and not known:
                self._raise_doubts([self._another_loop(used)], settled_by_going_on=False)
            self._alternates = True
        self._reading = [position.name for position in inbox.used if position.unfinished()]
        if self._saved:
            self._saved = {}
            for position in inbox.own:
                position.finished_epoch = None

    def _another_loop(self, used: list[str]) -> str:
        now = f"reads loader {used[0]!r}" if used else "does not read it"
        return (
            f"The checkpoint was saved in the middle of a pass over loader {self._reading[0]!r}, but the first step "
            f"after the resume {now}. If an earlier loop is running again, this resume is not exact. Skip the loops "
            "that were done, or join them in one: `run.steps(itertools.chain(first, second))`."
        )

    def _raise_doubts(self, doubts: list[str], *, settled_by_going_on: bool = True) -> None:
        if self._exact and not (settled_by_going_on and self._parts.tracer.went_on()):
            for doubt in doubts:
                warn(doubt)

    def at_last_item(self) -> bool:
        return self._loop is not None and self._loop.is_used_up(self._loop.taken)

    def goes_on(self) -> bool:
        """Whether another step can safely be waited for.

        That is so in a `run.steps` loop, whose end we will see, and while a loader has batches left in its pass.
        """
        return self._in_steps_loop or bool(self._reading)

    # What a save calls

    def record(self, *, by_hand: bool) -> dict[str, Any]:
        """The loop's place as plain values, for a checkpoint."""
        stepper, loop = self._parts.stepper, self._loop
        at_step_end = stepper.step is not None or (self._after_step and not by_hand)
        found = {
            "loops": self._loops,
            "epoch": self._epochs.record(),
            "step": self._steps.record(),
            "updates": self._updates.record(),
            "alternates": self._alternates,
            "reading": [p.name for p in stepper.inbox.own if p.name in self._reading and p.unfinished()],
            "entered": [p.name for p in stepper.inbox.own if p.training and (p.unfinished() or p.unstepped_batches())],
            "after block": at_step_end and not self._in_steps_loop,
            "gaps": self.gaps.record(),
            "doubts": [*self._saved.get("doubts", ()), *self._doubts(by_hand=by_hand)],
            "loop": self._saved.get("loop"),
        }
        if loop is not None:
            taken = loop.taken + 1 if stepper.step else loop.taken
            if loop.ended and loop.positions:
                taken = 0  # the count would only show where the job last resumed
            found["loop"] = {"parts": loop.describe(), "taken": taken, "ended": loop.ended or loop.is_used_up(taken)}
        self._doubted = by_hand and not stepper.step
        return found

    def _doubts(self, *, by_hand: bool) -> Iterator[str]:
        """The warnings for a resume from this save, which it drops if the trace shows that the run went on."""
        for position in self._parts.stepper.inbox.own:
            if position.misuse.may_read_ahead and position.unfinished():
                yield position.misuse.read_ahead()
        if by_hand:
            yield from self._cut_short()

    def may_be_cut_short(self) -> bool:
        """Whether the script has left its last step, or its epoch, earlier than it usually does."""
        return any(self._cut_short())

    def missing_work(self, step: Step) -> list[str]:
        return sorted((self._usual_work or set()) - step.work)

    def _cut_short(self) -> Iterator[str]:
        last, inbox = self._parts.stepper.last, self._parts.stepper.inbox
        if last is None or self._parts.stepper.step:
            return
        left = [(position.name, place) for position in inbox.own if (place := position.left_early())]
        if left and not last.ends_pass:
            name, place = left[0]
            yield (
                f"The saved run left epoch {place.epoch} of loader {name!r} after {place.position} batches, by `break` "
                "or by dropping its iterator, and then saved. That ends the epoch, so this run skips the rest of it. "
                f"{_TIME_LIMIT}"
            )
        elif last.outcome is Outcome.LEFT and (missing := self.missing_work(last)):
            yield (
                f"The saved run left step {last.number} before its {' and '.join(missing)}, and then saved. That step "
                f"counts as done, so this run goes on without it. {_TIME_LIMIT}"
            )
