"""Where the script's loops stand, beyond the count of steps and the loaders' positions.

A checkpoint records it, so that a resumed `run.steps` or `run.epochs` loop can go on there.

A loop's name is its function, its targets and a count, as in `train:for x, y #1`. The record has these keys:

    moment             The point at which the save was made: see `moments.py`. It is absent under a trainer or `fit`.
    loop               The parts of the last `run.steps` loop, and its items taken
    loops              How many loops over no loader have begun
    epochs             The epochs that `run.epochs` has finished
    current, began at  The present loop's names, and the step at which it began
    finished           All loops before it
    in epoch           Those of them that were in its epoch
    call sites         From where the function of each of those loops was called, the present one's last. For each
                       caller, that is its name and how many earlier statements in it name the same function.
    left               If the script left an epoch early and then saved: the loader, the epoch and the position
    shown epochs       For loaders that this epoch has finished, the epoch in which it read them
    ahead              By loader, the batches that a wrapper held
    epoch generators   The global generators as the epoch began
    loop generators    The global generators as a loop over a generator began

Under Keras's `fit`, `calls` has a record of each call, and `call moment` takes the place of `moment` if the save was
made in or after one. The variable `the calls of fit` has the parts of those records that hold arrays.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Optional, TypedDict

from dist_repro.data.inbox import Inbox
from dist_repro.data.position import Position
from dist_repro.data.reader import Reader
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run import wrappers
from dist_repro.run.moments import SavedMoment


class SavedLoop(TypedDict):
    parts: wrappers.Description
    #: Its items that steps had used.
    taken: int
    ended: bool


class SavedCall(TypedDict, total=False):
    """A call of a library's training loop. See `run/calls.py`."""

    #: The epoch that it trains up to.
    total: int
    #: What tells it from others: the targets of the loops around it, and the epoch of `run.epochs`.
    targets: list[dict[str, object]]
    epoch: int
    #: If a loop is around it, the epoch of each loader as it began.
    loaders: dict[str, int]
    ended: bool
    #: The global generators as that epoch began, and as the call ended.
    epoch_generators: dict[str, Any] | None
    generators: dict[str, Any] | None


#: The `loop` of a checkpoint. It is empty where none was stored, as under a trainer. Its keys are explained above.
SavedPlace = TypedDict(
    "SavedPlace",
    {
        "loop": Optional[SavedLoop],
        "loops": int,
        "moment": SavedMoment,
        "calls": list[SavedCall],
        "call moment": SavedMoment,
        "epochs": int,
        "current": list[str],
        "finished": list[str],
        "in epoch": list[str],
        "call sites": list[str],
        "left": list[Any],
        "began at": int,
        "shown epochs": dict[str, int],
        "ahead": dict[str, int],
        "epoch generators": dict[str, Any],
        "loop generators": dict[str, Any],
    },
    total=False,
)


class Loop:
    """One `run.steps` loop over an iterable."""

    def __init__(self, part: wrappers.Part, saved: SavedLoop | None) -> None:
        self._part: wrappers.Part | None = part
        self._description = wrappers.Description()
        self.loaders = [reader.passes for reader in part.readers()]
        #: The checkpoint's loop, if this one goes on from there.
        self.saved = saved
        #: Whether it has other items than that one had.
        self.reordered = False
        #: Its items that steps have used in this process.
        self.taken = 0
        self.ended = False

    def items(self) -> Iterator[object]:
        """Return its items. In a resumed loop they go on from where the saved one stood."""
        part = self._part
        assert part is not None
        if not self.saved:
            return iter(part.fresh())
        items = iter(part.resumed(self.saved["parts"], self.saved["taken"]))
        wrappers.reopen_passes(part)
        self.reordered = any(one.reordered for one in part.all_parts())
        return items

    def describe(self) -> wrappers.Description:
        return self._part.describe() if self._part else self._description

    def has_no_more(self, taken: int) -> bool:
        found = self.describe()
        return found["length"] is not None and found["skipped"] + taken >= found["length"]

    def is_used_up(self, taken: int) -> bool:
        """Whether so many items are all that is left of a loop that has no loader to say which epoch it is in."""
        return not self.loaders and self.has_no_more(taken)

    def let_go(self) -> None:
        """Drop the parts and keep their description. They hold the loaders' iterators, which must close now."""
        self._description, self._part = self.describe(), None

    def end(self, *, exhausted: bool) -> None:
        self.ended = True
        if exhausted:
            for passes in self.loaders:
                passes.loop_ran_out()


class LoopPlace(Observer):
    """Records where the script's loops stand, and takes a resumed loop there."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox, self._progress, self.loaders = inbox, inbox.progress, inbox.own
        self.restart({})

    def restart(self, saved: SavedPlace) -> None:
        """Go on from what `record` returned."""
        #: The checkpoint's loop, until another stands for it or the first step has ended.
        self._saved_loop = saved.get("loop")
        self._before_first_step = True
        #: The `run.steps` loop that is open, or was last. For a total there is only that number.
        self.loop: Loop | None = None
        self.total: int | None = None
        #: Whether the step in progress, or else the last, is one of `run.steps`.
        self.in_steps_loop = False
        #: Loops over no loader of ours that have begun. They stand for epochs.
        self.loops = saved.get("loops", 0)
        #: The epochs that `run.epochs` has finished, and the global generators as the present one began.
        self.epochs_done = saved.get("epochs", 0)
        if "epochs" not in saved and self._progress.steps_done:  # an older release has counted only the loaders'
            self.epochs_done = min((passes.epoch for passes in self.loaders if passes.is_trained_on), default=0)
        self.epoch_generators: dict[str, Any] | None = None
        self.loop_generators: dict[str, Any] | None = None
        #: The `names` of the present loop, the steps done as it began, and those of the loops before it in its epoch.
        self._current, self.began_at = saved.get("current", []), saved.get("began at", 0)
        self._in_round: list[str] = saved.get("in epoch", [])
        self._round: object = None
        self._finished = set(saved.get("finished", ()))
        #: The `call_site` of each loop that has begun, with the present one's last.
        self._call_sites = saved.get("call sites", [])
        #: By loader, the epoch in which this round of the outermost loop has read it.
        self._shown = dict(saved.get("shown epochs", {}))
        self._read: dict[str, int] = {}
        #: The names of the loaders that the last step has left in the middle of a pass.
        self.reading: list[str] = []
        #: What every finished step has done.
        self._usual_work: set[str] | None = None
        shown = dict(self._shown)
        if self._saved_loop and not self._saved_loop["ended"]:
            shown.update(wrappers.finished_loaders(self._saved_loop["parts"]))
        for passes in self.loaders:
            passes.finished_epoch = shown.get(passes.name)

    @staticmethod
    def names(loop: str, readers: Iterable[Reader | Any]) -> list[str]:
        """What a loop goes by: its place in the script, with each loader that it reads."""
        return [f"{loop} over {reader.name!r}" for reader in readers] or [loop]

    def open_loop(self, part: wrappers.Part, *, is_same_round: bool) -> Loop:
        """`is_same_round` says that the loops around it stand where they did at the save."""
        saved = self._saved_loop
        if not saved or part.length == 0 or not part.resembles(saved["parts"]):
            return Loop(part, None)
        self._saved_loop = None
        return Loop(part, saved if not saved["ended"] or (is_same_round and not part.readers()) else None)

    def begin(self, loop: Loop | None, name: str, read: Sequence[Any], outermost: object, *, resumed: bool) -> None:
        """Note that steps are about to come from another loop, which reads these loaders' passes.

        `outermost` is a value that changes with each round of the outermost loop, or None if there is no such value.
        """
        self.loop, names = loop, self.names(name, read)
        if loop and loop.saved and not resumed:  # the script has been edited, and the names mean nothing any more
            self._finished.clear()
        elif not resumed:
            is_same_round = outermost is not None and outermost == self._round
            self._finished.update(self._current)
            self._in_round = [*self._in_round, *self._current] if is_same_round else []
            self._shown = {**self._shown, **self._read} if is_same_round else {}
            self.began_at = self._progress.steps_done
            self.loops += loop is not None and not loop.loaders
        self._current, self._round, self._read = (
            names,
            outermost,
            {passes.name: passes.next_start().epoch if loop else passes.epoch for passes in read},
        )

    def called_from(self, site: str, *, resumed: bool) -> None:
        """A loop that is resumed takes the saved one's place, since an edited script may call it from elsewhere."""
        earlier = self._call_sites[:-1] if resumed else self._call_sites
        self._call_sites = [*(one for one in earlier if one != site), site]

    def before_step(self, step: Step) -> None:
        self.in_steps_loop, step.begins_loop = step.in_steps_loop, self.began_at == step.number
        if not step.in_steps_loop:
            self.loop = None

    def after_step(self, step: Step) -> None:
        if step.outcome is Outcome.RAISED:
            return
        if self.loop is not None:
            self.loop.taken += 1
        step.ends_loop = step.in_steps_loop and self._ends_with(step)
        if step.outcome is Outcome.FINISHED:
            self._usual_work = step.work if self._usual_work is None else self._usual_work & step.work
        self.reading = [passes.name for passes in self._inbox.used if passes.unfinished()]
        if self._before_first_step:
            self._before_first_step, self._saved_loop = False, None
            for passes in self.loaders:
                passes.finished_epoch = None

    def _ends_with(self, step: Step) -> bool:
        """Whether a `run.steps` loop is known to have no item after this step's."""
        loop = self.loop
        if loop is None:
            return step.steps_done == self.total
        if loop.loaders and step.ends_pass:
            last = loop.loaders[-1:] if wrappers.has_chain(loop.describe()) else loop.loaders
            return any(passes in self._inbox.used and passes.at_end() for passes in last)
        is_drained = step.ends_pass and not any(passes.training for passes in self.loaders)
        return is_drained or loop.is_used_up(loop.taken)

    def has_another_item(self) -> bool:
        """Whether the loop around the steps is known to go on."""
        loop = self.loop
        if loop is None and self.in_steps_loop:
            return self._progress.steps_done != self.total
        if loop and loop.has_no_more(loop.taken):
            return False
        return bool(self.reading) or bool(loop and not loop.loaders and loop.describe()["length"] is not None)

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
        return next(((passes.name, where) for passes in self.loaders if (where := passes.left_early())), None)

    def left_undone(self) -> list[str]:
        """Return the usual work that the last step lacks because the script has left it."""
        last = self._progress.last
        return self.missing_work(last) if last and last.outcome is Outcome.LEFT and not self._progress.step else []

    def record(self, *, in_epoch: bool) -> SavedPlace:
        """`in_epoch` says that a resume is to enter the present round of the outermost loop again."""
        saved, loop = self._saved_loop, self.loop
        if loop is not None:
            taken = loop.taken + 1 if self._progress.step else loop.taken
            if loop.ended and loop.loaders:
                taken = 0  # the count would only show where the job last resumed
            saved = SavedLoop(parts=loop.describe(), taken=taken, ended=loop.ended or loop.is_used_up(taken))
        place: SavedPlace = {
            "loop": saved,
            "loops": self.loops,
            "epochs": self.epochs_done + (self.epoch_generators is not None and not in_epoch),
            "current": self._current,
            "finished": sorted(self._finished.union(() if in_epoch else self._current)),
            "call sites": self._call_sites,
            "began at": self.began_at,
        }
        if in_epoch:
            place["in epoch"] = self._in_round if self.epoch_generators else []
            place["shown epochs"] = {name: epoch for name, epoch in self._shown.items() if name not in self._read}
            place["ahead"] = {passes.name: passes.ahead.held for passes in self.loaders if passes.ahead.held}
            if self.epoch_generators:
                place["epoch generators"] = self.epoch_generators
            if self.loop_generators:
                place["loop generators"] = self.loop_generators
        return place
