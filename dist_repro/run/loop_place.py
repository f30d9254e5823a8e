"""Where the script's loop stands, beyond the count of steps and the loaders' positions.

A checkpoint records it, so that a resumed `run.steps` loop can go on there.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Optional, TypedDict

from dist_repro.data.inbox import Inbox
from dist_repro.data.position import Position
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run import wrappers
from dist_repro.run.schedule_gaps import SavedGaps, ScheduleGaps
from dist_repro.state.entries import Entry


class SavedLoop(TypedDict):
    parts: wrappers.Description
    #: Its items that steps had used.
    taken: int
    ended: bool


class SavedCounters(TypedDict):
    starts: dict[str, int] | None
    count: int | None
    proven: bool


class SavedUpdates(TypedDict):
    period: int | None
    since: int
    updated: bool
    flushes: bool


#: The `loop` of a checkpoint. It is empty where none was stored, as under a trainer.
SavedPlace = TypedDict(
    "SavedPlace",
    {
        "loop": Optional[SavedLoop],
        "loops": int,
        "gaps": SavedGaps,
        # The rest is what detectors have noted. The core only passes it on.
        "epoch": SavedCounters,
        "step": SavedCounters,
        "updates": SavedUpdates,
        "alternates": bool,
        "reading": list[str],
        "doubts": list[str],
        "entered": list[str],
        "after block": bool,
    },
    total=False,
)


class Loop:
    """One `run.steps` loop over an iterable."""

    def __init__(self, part: wrappers.Part, saved: SavedLoop | None) -> None:
        self._part: wrappers.Part | None = part
        self._description = wrappers.Description()
        self.loaders = [one.reader.passes for one in part.all_parts() if isinstance(one, wrappers.LoaderPart)]
        #: The checkpoint's loop, if this one stands for it.
        self.saved = saved
        #: Whether it goes on from there, and whether it then has other items than that one had.
        self.resumed, self.reordered = saved is not None and not saved["ended"], False
        #: Its items that steps have used in this process.
        self.taken = 0
        self.ended = False

    def items(self) -> Iterator[object]:
        """Return its items. In a resumed loop they go on from where the saved one stood."""
        part = self._part
        assert part is not None
        if not (self.saved and self.resumed):
            return iter(part.fresh())
        items = iter(part.resumed(self.saved["parts"], self.saved["taken"]))
        wrappers.reopen_passes(part)
        self.reordered = any(one.reordered for one in part.all_parts())
        return items

    def describe(self) -> wrappers.Description:
        return self._part.describe() if self._part else self._description

    def is_used_up(self, taken: int) -> bool:
        """Whether so many items are all that is left of a loop that has no loader to say which epoch it is in."""
        found = self.describe()
        return not self.loaders and found["length"] is not None and found["skipped"] + taken >= found["length"]

    def let_go(self) -> None:
        """Drop the parts and keep their description. They hold the loaders' iterators, which must close now."""
        self._description, self._part = self.describe(), None

    def end(self, *, exhausted: bool) -> None:
        self.ended = True
        if exhausted:
            for passes in self.loaders:
                passes.loop_ran_out()


class LoopPlace(Observer):
    """Records where the script's loop stands, and takes a resumed loop there."""

    def __init__(self, entries: Mapping[str, Entry], inbox: Inbox) -> None:
        self._entries, self._inbox, self._progress = entries, inbox, inbox.progress
        self.restart({}, exact=True)

    def restart(self, saved: SavedPlace, *, exact: bool) -> None:
        """Go on from what `record` returned."""
        #: The checkpoint's loop, until another stands for it or the first step has ended.
        self._saved_loop = saved.get("loop")
        self._before_first_step = True
        #: The loop of the last step.
        self.loop: Loop | None = None
        #: The loop that is about to begin a step, and whether `run.steps` is. It has no `Loop` if it is given a total.
        self._entering: Loop | None = None
        self._announced = False
        #: Whether the last step was one of `run.steps`, and whether it began another loop or a loader's pass.
        self.in_steps_loop = self.began_epoch = False
        #: Loops over no loader of ours that have begun. They stand for epochs.
        self.loops = saved.get("loops", 0)
        #: The names of the loaders that the last step has left in the middle of a pass.
        self.reading: list[str] = []
        #: What every finished step has done.
        self._usual_work: set[str] | None = None
        self.gaps = ScheduleGaps(self._entries, saved.get("gaps") if exact else None)
        if self._saved_loop and not self._saved_loop["ended"]:
            finished = dict(wrappers.finished_loaders(self._saved_loop["parts"]))
            for passes in self._inbox.own:
                passes.finished_epoch = finished.get(passes.name)

    def open_loop(self, over: Iterable[object]) -> Loop:
        part, saved = wrappers.take_apart(over), self._saved_loop
        if not saved or part.length == 0 or not part.resembles(saved["parts"]):
            return Loop(part, None)
        loop, self._saved_loop = Loop(part, saved), None
        if loop.resumed:
            self.loop = loop
        return loop

    def enter(self, loop: Loop | None) -> None:
        """Note that the next step is for an item of `run.steps`."""
        self._entering, self._announced = loop, True

    def before_step(self, step: Step) -> None:
        loop, self._entering = self._entering, None
        self.in_steps_loop, self._announced = self._announced, False
        if loop is not None and loop is not self.loop and not loop.loaders and not (loop.resumed or loop.taken):
            self.loops += 1
        new_pass = any(passes.began_anew() for passes in self._inbox.own)
        self.began_epoch, self.loop = new_pass or loop is not self.loop, loop
        self.gaps.end(new_pass=new_pass)

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            return
        if self.loop is not None:
            self.loop.taken += 1
        if step.outcome is Outcome.FINISHED:
            self._usual_work = step.work if self._usual_work is None else self._usual_work & step.work
        self.gaps.begin(ends_pass=step.ends_pass)
        self.reading = [passes.name for passes in self._inbox.used if passes.unfinished()]
        if self._before_first_step:
            self._before_first_step, self._saved_loop = False, None
            for passes in self._inbox.own:
                passes.finished_epoch = None

    def at_last_item(self) -> bool:
        return self.loop is not None and self.loop.is_used_up(self.loop.taken)

    def goes_on(self) -> bool:
        """Whether another step can safely be waited for.

        That is so in a `run.steps` loop, whose end we will see, and while a loader has batches left in its pass.
        """
        return self.in_steps_loop or bool(self.reading)

    def missing_work(self, step: Step) -> list[str]:
        """Return what every finished step has done, and this one has not."""
        return sorted((self._usual_work or set()) - step.work)

    def left_epoch(self) -> tuple[str, Position] | None:
        """Return the name of a loader whose epoch the script has just left earlier than it usually does, and where."""
        last = self._progress.last
        if last is None or last.ends_pass or self._progress.step:
            return None
        return next(((passes.name, where) for passes in self._inbox.own if (where := passes.left_early())), None)

    def left_undone(self) -> list[str]:
        """Return the usual work that the last step lacks because the script has left it."""
        last = self._progress.last
        return self.missing_work(last) if last and last.outcome is Outcome.LEFT and not self._progress.step else []

    def record(self) -> SavedPlace:
        saved, loop = self._saved_loop, self.loop
        if loop is not None:
            taken = loop.taken + 1 if self._progress.step else loop.taken
            if loop.ended and loop.loaders:
                taken = 0  # the count would only show where the job last resumed
            saved = SavedLoop(parts=loop.describe(), taken=taken, ended=loop.ended or loop.is_used_up(taken))
        return SavedPlace(loop=saved, loops=self.loops, gaps=self.gaps.record())
