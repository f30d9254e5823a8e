"""Takes note each time that the script's own loop hands us control, so that a save can be entered again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from types import CodeType, GeneratorType

from dist_repro.checkpoint.encoding import copy_of
from dist_repro.data.inbox import Inbox
from dist_repro.data.passes import Passes
from dist_repro.data.reader import PassIterator
from dist_repro.process import counters, steps
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.rng.portable import get_rng_state
from dist_repro.run import moments, outer_counts, wrappers
from dist_repro.run.calls import Calls, without_calls
from dist_repro.run.differences import Differences
from dist_repro.run.loop_place import Loop, LoopPlace, SavedPlace
from dist_repro.run.moments import BATCH, OUTER, ScriptState
from dist_repro.run.recording import Recording
from dist_repro.run.reentry import Reentry
from dist_repro.run.scopes import Scope, call_site, innermost_loop
from dist_repro.run.script import Script
from dist_repro.run.tracer import Moment
from dist_repro.run.way_back import LOADER, WayBack
from dist_repro.state.changes import Change
from dist_repro.state.registry import Registry
from dist_repro.state.undoing import Undo

_REORDERED = (
    "run.steps() was given other items, or another order of them, than the loop in which the checkpoint was saved. "
    "Loop with `for epoch in run.epochs(total):`, which repeats the draws at the top of an epoch, or use "
    "dist_repro.torch.DataLoader and put it in `state`."
)


class Guide(Observer):
    def __init__(
        self, registry: Registry, inbox: Inbox, place: LoopPlace, differences: Differences, exempt: Collection[str]
    ) -> None:
        self._registry, self._inbox, self._place, self._differences = registry, inbox, place, differences
        self.script = Script(registry, exempt)
        self.calls = Calls(self.script, place, differences)
        #: From a resume to the end of its first step.
        self.way_back: WayBack | None = None
        #: The function that has last called `run.step`, and the one before it.
        self.caller: CodeType | None = None
        self._last_caller: CodeType | None = None

    def restart(self, place: SavedPlace, changes: dict[str, Change], undo: Undo | None) -> None:
        """Expect the script to come back to the point at which it was saved."""
        self.way_back = self._last_caller = None
        self.calls.restart(place, changes, undo, done := self._inbox.progress.steps_done)
        if moment := place.get("moment"):
            reentry = Reentry(self.script, moment, without_calls(changes), undo, done)
            self.way_back = WayBack(self.script, reentry, self._place, place, self._differences)
            self.way_back.prepare_loaders()

    def on_the_way(self) -> None:
        if self.way_back:
            self.way_back.on_the_way()

    @property
    def runs_twice(self) -> bool:
        return self.calls.is_on_the_way or (self.way_back is not None and self.way_back.runs_twice)

    # Loops

    def _round(self, scopes: Sequence[Scope]) -> object:
        """A value that tells the rounds of the outermost loop apart, unless that is the loop around the steps."""
        if self._place.epoch_generators is not None:
            return self._place.epochs_done
        open_loops = [(scope, loop) for scope in scopes for loop in scope.loops]
        for scope, loop in open_loops[:-1]:
            targets = moments.targets_of(scope, loop, (), only_numbers=True)
            return [loop, targets] if targets else None
        return None

    def _begin(self, loop: Loop | None, scopes: Sequence[Scope], read: Sequence[Passes]) -> None:
        way_back, name = self.way_back, innermost_loop(scopes)
        resumed = way_back is not None and way_back.takes_up(self._place.names(name, read))
        self._place.begin(loop, name, read, self._round(scopes), resumed=resumed)
        self._place.called_from(call_site(scopes), resumed=resumed)
        self.script.visit(scopes)

    def open_epoch(self, *, is_last: bool) -> bool:
        """`run.epochs` is asked for an epoch. Returns whether it has one."""
        self.calls.epoch_begins()
        if self.way_back:
            self.way_back.epoch_begins(self.script.stack.scopes(), is_last=is_last)
        if is_last:
            self.script.outermost_ended()
        else:
            self._place.epoch_generators, steps.epoch = get_rng_state(), self._place.epochs_done
        return not is_last

    def close_epoch(self) -> None:
        self._place.epochs_done, self._place.epoch_generators = self._place.epochs_done + 1, None
        steps.epoch = None

    def open_steps(self, over: Iterable[object], *, is_total: bool) -> tuple[Loop | None, Iterator[object] | None]:
        """A `run.steps` loop is asked for its first item. Its items are None if no step is to come from it."""
        script, place, way_back = self.script, self._place, self.way_back
        scopes, part = script.stack.scopes(), wrappers.take_apart(over)
        if part.is_opaque and not counters.is_iterator(over) and not self._registry.holds(over):
            part = wrappers.take_apart(over := iter(over))
        goes_on_by_itself = any(
            one.is_at_head and moments.finds_its_way(one, one.loops[-1], moments.OF_STEPS) for one in scopes
        )
        sources = [] if goes_on_by_itself else [one.source for one in part.all_parts() if one.is_opaque]
        script.selection.sources = [source for source in sources if not _follows_the_steps(source)]
        if way_back and way_back.skips(scopes, part.readers(), is_empty=part.length == 0):
            return None, None
        if way_back:
            part = wrappers.take_apart(over)  # what it is made of may have been put back
        if part.length == 0 and not way_back:
            return None, None
        for one in part.all_parts() if way_back and scopes else ():
            one.slides = moments.has_sliding_range(scopes)
        for reader in part.readers():
            reader.passes.ahead.restart()  # nothing that prefetches stands between this loop and the loader
        is_same_round = way_back is not None and way_back.reentry.is_at_head(scopes)
        loop = None if is_total else place.open_loop(part, is_same_round=is_same_round)
        items = loop.items() if loop else iter(over)
        resumed = bool(way_back and way_back.is_yet_to_count and (is_total or (loop and loop.saved)))
        place.total = over.stop if is_total and isinstance(over, range) else None
        self._begin(loop, scopes, [reader.passes for reader in part.readers()])
        if not resumed:
            place.loop_generators = get_rng_state() if script.selection.sources else None
        elif way_back:
            place.loop_generators = way_back.saved.get("loop generators")
            taken = self._inbox.progress.steps_done - place.began_at
            self._differences.add([_REORDERED] if loop and loop.reordered else [])
            way_back.resume_sources(script.selection.sources if taken else [])
            if way_back.count_on(lambda source: False, scopes, taken):
                wrappers.reopen(items)
                return loop, iter(())
        return loop, items

    def is_at_head(self, iterator: PassIterator) -> bool:
        """Whether the loop around `with run.step():` is asking this loader for the next step's batch."""
        passes, last = iterator.reader.passes, self._inbox.progress.last
        is_read = passes.is_trained_on
        if not (last and last.of_script and is_read) or last.in_steps_loop or passes.ahead.held:
            return False
        if passes.training if iterator.is_fresh else passes.at_end():
            return False
        scopes = self.script.stack.scopes()
        return any(one.is_at_head and one.name_of(one.loops[-1]) == self.script.loop for one in scopes)

    def pass_begins(self, iterator: PassIterator) -> None:
        """Note a new pass before its first step, since a save is about to be made."""
        scopes = self.script.stack.scopes()
        while scopes and innermost_loop(scopes) != self.script.loop:
            scopes.pop()
        self._begin(
            None, scopes, self._inbox.used if iterator.reader.passes in self._inbox.used else [iterator.reader.passes]
        )

    # Steps

    def before_step(self, step: Step) -> None:
        if not step.of_script:
            self.way_back = None
            self.script.forget()
            return
        self.calls.script_steps()
        if self.way_back:
            self.way_back.step_begins(in_steps_loop=step.in_steps_loop)
        if step.in_steps_loop:
            self._last_caller, step.postpones_save = None, self.script.collects
            return
        loaders = self._inbox.loaders()
        if self.caller is self._last_caller and not any(map(Passes.began_anew, loaders)):
            return
        read = [passes for passes in loaders if passes.unstepped_batches()]
        began_anew = bool(read) and all(passes.began_anew() for passes in read)
        if self.caller is not self._last_caller or began_anew:
            self._last_caller, scopes = self.caller, self.script.stack.scopes()
            if self._place.began_at == step.number and self._inbox.progress.last:
                self.script.visit(scopes)  # `pass_begins` has noted it
            else:
                self._begin(None, scopes, read)

    def after_step(self, step: Step) -> None:
        self.calls.step_ended()
        if self.way_back and step.outcome is not Outcome.RAISED:
            self.way_back.step_ended()
            self.way_back = None

    # Saves

    def carries_on(self) -> bool:
        """Whether the script has not come back yet, so that a save holds what the checkpoint did."""
        return self.way_back is not None and not (self.way_back.has_arrived and self.script.around_steps)

    def is_no_use_to_save(self) -> bool:
        """As a `with run.step():` block ends: whether the loop goes on at once, or has code left that matters."""
        return (
            bool(self._place.reading) and all(scope.ends_its_round() for scope in self.script.stack.scopes()[-1:])
        ) or self.would_skip_code(Recording(self.script).by_hand())

    def would_skip_code(self, state: ScriptState) -> bool:
        """Whether a resume from a save that the script has asked for would skip code, or run some twice for good."""
        if self.carries_on():
            return any(scope.loops for scope in self.script.stack.scopes())
        return bool(state.moment and state.moment["skipped"])

    def record(
        self, moment: Moment, *, everything: bool = False, is_last: bool = False
    ) -> tuple[SavedPlace, ScriptState]:
        """Return the loops' place and the script's variables, for a checkpoint.

        `is_last` is for a save that counts only if the script leaves its loop right after it.
        """
        if (state := self.calls.state()) is None:
            return self.calls.add_to(*self._of_loops(moment, everything=everything, is_last=is_last), is_own=False)
        if is_last and state.moment:
            state.moment["skipped"] = []
        return self.calls.add_to(self._place.record(in_epoch=False), state, is_own=True)

    def _of_loops(self, moment: Moment, *, everything: bool, is_last: bool) -> tuple[SavedPlace, ScriptState]:
        script, place, progress = self.script, self._place, self._inbox.progress
        if self.way_back and self.carries_on():
            return self.way_back.saved, ScriptState(self.way_back.reentry.moment, self.way_back.reentry.changes)
        recording = Recording(script, everything=everything)
        if moment is Moment.BY_HAND or not script.around_steps:
            state = recording.by_hand()
        elif moment is Moment.BEFORE:
            state = recording.at_step()
        else:
            is_fresh = place.began_at == progress.steps_done
            state = recording.at_head(goes_on=is_fresh or place.has_another_item(), is_fresh=is_fresh)
        if state.moment is None:
            return place.record(in_epoch=False), state
        if (
            script.collects
            and state.moment["level"] == BATCH
            and script.is_open(script.loop)
            and place.began_at < progress.steps_done
        ):
            state.moment["skipped"].append("the comprehension's result")
        if is_last:
            state.moment["skipped"] = []
        is_open = script.is_open(state.moment["loop"])
        in_epoch = state.moment["level"] != OUTER or not script.is_outermost(state.moment["loop"])
        if state.moment["level"] == BATCH and not is_open and self._inbox.had_batch and not place.reading:
            state.moment["targets"].pop(state.moment["loop"], None)  # its pass is over
        elif state.moment["level"] != OUTER and is_open and outer_counts.may_hide_counts(script.stack.scopes()):
            state.moment["counts"] = outer_counts.read(self._is_ours, state.moment["level"])
        for passes in self._inbox.all_others:
            if passes.ever_stepped and (reader := passes.reader()) and not passes.managed:
                state.variables[LOADER.format(passes.name)] = "value", reader.state(of_steps=True)
        saved: SavedPlace = {**place.record(in_epoch=in_epoch), "moment": state.moment}
        if moment is Moment.BY_HAND and (left := place.left_epoch()) and not (is_open and recording.goes_on):
            saved["left"] = [left[0], left[1].epoch, left[1].batches]
        return saved, state

    def _is_ours(self, source: object) -> bool:
        if not self._place.in_steps_loop:
            return isinstance(source, PassIterator) and source.reader.passes.training
        return type(source) is GeneratorType and source.__qualname__ == "Steps.__iter__"

    def copy_for_undoing(self, moment: Moment) -> dict[str, Change]:
        return copy_of(self.record(moment, everything=True)[1].variables, self._registry.meshes)


def _follows_the_steps(source: object) -> bool:
    return type(source) is GeneratorType and not set(moments.OF_STEPS).isdisjoint(source.gi_code.co_names)
