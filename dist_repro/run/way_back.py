"""Leads a resumed script back to where it was saved. It decides which loops to skip, and when it is there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import cast

from dist_repro import objects
from dist_repro.data.reader import LoaderState, PassIterator, Reader
from dist_repro.process import counters
from dist_repro.rng.portable import set_rng_state
from dist_repro.run import moments, outer_counts, set_orders
from dist_repro.run.differences import Differences
from dist_repro.run.loop_place import LoopPlace, SavedPlace
from dist_repro.run.moments import BATCH, OUTER, STEP, SavedMoment
from dist_repro.run.reentry import Reentry
from dist_repro.run.scopes import Scope, call_site, innermost_loop
from dist_repro.run.script import Script
from dist_repro.state import iterators
from dist_repro.state.sorts import Sort

#: The label of the position of a loader that steps read, and that `state` lacks.
LOADER = "the loader {!r}"
_FRAMEWORKS = ("torch", "tensorflow", "accelerate", "lightning", "keras")
_STARTS_OVER = (
    "{} takes its items from a {}, which has started over, and which we cannot move on. Use a list, or "
    "dist_repro.torch.DataLoader in `state`."
)
_LEFT = (
    "The saved run left loader {!r} in epoch {} after {} batches, and then saved. That has ended the epoch, so this "
    "run would skip the rest of it. To end a job early, call run.stop(), which saves where the loop stands."
)


class WayBack:
    """It lasts from a resume to the end of the first step."""

    def __init__(
        self, script: Script, reentry: Reentry, place: LoopPlace, saved: SavedPlace, differences: Differences
    ) -> None:
        self._script, self.reentry, self._place, self.saved = script, reentry, place, saved
        self._differences, self._moment = differences, reentry.moment
        self.has_arrived = False
        #: How many more loops like the saved one come before it in its epoch.
        self._repeats = sum(name in saved.get("current", ())[:1] for name in saved.get("in epoch", ()))
        self._placed: set[Reader] = set()
        #: What the saved loop had begun to take items from.
        self._sources: Sequence[object] = ()
        #: Whether the saved loop has been taken up, and whether the counters around it have been moved on.
        self._is_taken_up = self._counted = self._epochs_counted = False

    @property
    def runs_twice(self) -> bool:
        """Whether the code that is running now has run before the save."""
        return not self.has_arrived and self._moment["level"] != OUTER and self.reentry.undo is not None

    @property
    def is_yet_to_count(self) -> bool:
        return self._moment["level"] != OUTER and not self._counted

    def is_back(self) -> bool:
        """Whether the script has come to the point of the save, also if it has not handed us control there."""
        if self.has_arrived or self.reentry.has_passed(scopes := self._script.stack.scopes()):
            return True
        ended = (one.name_of(loop) for one in scopes for loop in one.flow.loops if one.offset >= loop.span.stop)
        return self._moment["level"] == OUTER and self._moment["loop"] in ended

    def takes_up(self, names: list[str]) -> bool:
        """Whether a loop of these names, which is beginning, is the rest of the saved one."""
        was, self._is_taken_up = self._is_taken_up, True
        return not was and self._moment["level"] != OUTER and not set(names).isdisjoint(self.saved.get("current", ()))

    def prepare_loaders(self) -> None:
        """Hold the loaders' positions, which the top of an epoch may set or use up a second time."""
        feeds_steps = any(passes.is_trained_on for passes in self._place.loaders)
        for passes in self._place.loaders if self.reentry.undo else ():
            passes.hold(is_on_the_way=self.runs_twice, rewind=not feeds_steps)

    def on_the_way(self) -> None:
        if not self.has_arrived:
            self.reentry.on_the_way(self._script.stack.scopes())

    def _arrive(self, call: str, scopes: Sequence[Scope]) -> None:
        self.has_arrived = True
        for passes in self._place.loaders:
            passes.is_held = False
        self.reentry.arrive(call, scopes)
        self._differences.add([*self.reentry.missing, *self._uncounted_rounds(scopes)])
        self._differences.meet(call)

    def _uncounted_rounds(self, scopes: Sequence[Scope]) -> Iterator[str]:
        """A loop over a `range` whose body assigns its target, as it may `_`, does not show where it stands."""
        scope = next(
            (scope for scope in scopes if (scope.loops and not scope.is_at_head) or len(scope.loops) > 1), None
        )
        if scope is None:
            return
        loop, current = scope.loops[0], set(self.saved.get("current", ()))
        is_hidden = loop.targets and set(loop.targets) <= scope.flow.assigned_in(loop) and "range" in loop.source
        has_gone_round = scope.name_of(loop) == self._moment["loop"] or set(current) & set(
            self.saved.get("finished", ())
        )
        if is_hidden and has_gone_round and not moments.finds_its_way(scope, loop, ("epoch", *moments.OF_STEPS)):
            yield f"The loop `for {loop.targets[0]} in range(...)` has started again. Loop over run.epochs(total)."

    def place_loader(self, reader: Reader) -> None:
        """Give a loader that is not in `state` the position that the saved run's had."""
        _, saved = self.reentry.changes.get(LOADER.format(reader.name), ("", None))
        is_due = reader not in self._placed and not (self.has_arrived and self._placed)
        if saved and is_due and not reader.passes.managed and saved["layout"] == reader.layout():
            self._placed.add(reader)
            reader.load(cast(LoaderState, saved))

    def _was_done(self, scopes: Sequence[Scope], readers: Sequence[Reader]) -> bool:
        """Whether the saved run had finished this loop, and was in a later one."""
        if self.has_arrived or self.reentry.undo is None or self.reentry.has_passed(scopes):
            return False
        names = set(self._place.names(innermost_loop(scopes), readers))
        site, sites = call_site(scopes), self.saved.get("call sites", [])
        if names.isdisjoint(self.saved.get("current", ())) or self._moment["level"] == OUTER:
            return site in sites and names.issubset(self.saved.get("finished", ()))
        self._repeats -= 1
        return self._repeats >= 0 or site in sites[:-1]

    # Where the script hands us control

    def epoch_begins(self, scopes: Sequence[Scope], *, is_last: bool) -> None:
        """`run.epochs` is asked for an epoch. With `is_last` it has none left."""
        if self.has_arrived:
            return
        if not self._epochs_counted and not is_last:
            self._epochs_counted = True
            outer_counts.Moved(lambda _: False, {**self._moment, "counts": []}, scopes, self._place.epochs_done)
        if self.reentry.is_at_head(scopes) or (self._moment["level"] == OUTER and not is_last):
            self._arrive("run.epochs()", scopes)
            return
        self.reentry.on_the_way(scopes)
        if not is_last and self.reentry.undo and (generators := self.saved.get("epoch generators")):
            set_rng_state(generators)  # the top of the epoch draws what it drew the first time

    def skips(self, scopes: Sequence[Scope], readers: Sequence[Reader], *, is_empty: bool) -> bool:
        """A `run.steps` loop is about to begin. Returns whether it is to have no items."""
        for reader in readers:
            self.place_loader(reader)
        is_saved_loop = self.reentry.is_at_head(scopes)
        if self.has_arrived or (is_empty and not is_saved_loop) or self._was_done(scopes, readers):
            self.on_the_way()
            return not self.has_arrived
        if self._moment["level"] != STEP:
            if generators := self.saved.get("loop generators"):
                set_rng_state(generators)  # a generator that is run on draws the order that it drew then
            self._arrive("run.steps()", scopes)
        return False

    def count_on(self, is_ours: outer_counts.IsOurs, scopes: Sequence[Scope], taken: int) -> bool:
        """Move the counters around a resumed loop on. Returns whether one of them has no item left."""
        self._counted = True
        moved = outer_counts.Moved(is_ours, self._moment, scopes, taken)
        self._differences.add(moved.problems)
        return moved.is_used_up

    def resume_sources(self, sources: Sequence[object]) -> None:
        """Stop if one starts over. It is asked again after the first step, when a generator shows what it reads."""
        self._sources = sources
        lost = filter(self._starts_over, sources)
        self._differences.add(_STARTS_OVER.format("run.steps()", type(one).__name__) for one in lost)

    def _lost_iterators(self) -> Iterator[str]:
        """Describe the script's variables that it passes to `next`, and that have started over."""
        is_mid_loop = self.saved.get("began at", 0) < self.reentry.steps_done and self._moment["level"] != OUTER
        for scope in self._script.stack.scopes():
            names = {name for one in scope.flow.statements if "next" in one.mentions for name in one.reads}
            names -= scope.flow.derived_from(moments.OF_STEPS) | self._script.variables.exempt
            for name, value in scope.read().items() if names else ():
                is_made_anew = scope.prefix + name in self._moment["late"] and not is_mid_loop
                if name in names and not is_made_anew and iterators.is_lost(value) and self._starts_over(value):
                    yield _STARTS_OVER.format(f"next({name})", type(value).__name__)

    def _starts_over(self, source: object) -> bool:
        """Whether nothing moves it on, as with a stock loader, a database's cursor or a pipe."""
        registry, sorter = self._script.variables.registry, self._script.variables.sorter
        if any(not entry.comparable for entry in registry.entries.values()):
            return False  # such an entry may be what it reads from
        if objects.package_of(type(source).__module__) in _FRAMEWORKS:
            return not registry.holds(source)
        is_left_out = iterators.is_lost(source) and sorter.sort(source) in (Sort.LAUNCH, Sort.UNKNOWN)
        return is_left_out and not any(map(registry.holds, counters.sources(source)))

    def fetching(self, iterator: PassIterator, *, in_steps: bool, in_step: bool) -> bool:
        """The script asks a loader for a batch. Returns whether the pass is to end instead."""
        reader, scopes = iterator.reader, self._script.stack.scopes()
        is_direct = bool(scopes) and scopes[-1].is_at_head and not in_steps
        if is_fresh := iterator.is_fresh:
            self.place_loader(reader)
            if is_direct and self._was_done(scopes, [reader]):
                return True
        taken = reader.passes.next_start().batches if is_fresh else 0
        is_read = self._place.names(self._moment["loop"], [reader])[0] in self.saved.get("current", ())
        if not self.has_arrived and not in_step:
            if iterator.is_fresh and self.runs_twice and self.reentry.undo:
                self.reentry.undo.of_datasets()
            if self._moment["level"] == BATCH and is_read and not in_steps and self.reentry.is_at_head(scopes):
                self._arrive("the loop over a loader", scopes)
                self._script.visit(scopes)
                if reader.passes.next_start().batches:
                    iterator.reopen()
        if is_fresh and not self.saved.get("ahead"):
            self.reentry.in_generators(scopes)
        if in_steps and self._place.loop and self._place.loop.loaders:
            return False  # run.steps has seen what stands around this loader
        in_saved_loop = any(one.is_at_head and one.name_of(one.loops[-1]) == self._moment["loop"] for one in scopes)
        if in_saved_loop and is_read and not in_steps and self.is_yet_to_count:
            is_used_up = self.count_on(lambda source: source is iterator, scopes, taken)
            if is_used_up:
                iterator.reopen()
            return is_used_up
        if taken and any(scope.is_generator for scope in scopes[-1:]):  # it may count the batches that it passes on
            outer_counts.inside_generator(iterator, scopes[-1], taken)
        if is_fresh and not in_steps:
            self._differences.add(outer_counts.cycles_around(iterator))
        return False

    def step_begins(self, *, in_steps_loop: bool) -> None:
        scopes = self._script.stack.scopes()
        if left := self.saved.get("left"):
            self._differences.add_unless_repeated([_LEFT.format(*left)])
        if not self.has_arrived:
            self._arrive("run.step()", scopes)
        elif not in_steps_loop and any(passes.training and not passes.began_anew() for passes in self._place.loaders):
            name = self._moment["loop"]  # its own targets have been set since
            own: SavedMoment = {**self._moment, "targets": {name: self._moment["targets"].get(name, {})}}
            self._differences.add(moments.differing_targets(own, scopes, self._script.variables.exempt))
        registry = self._script.variables.registry
        self._differences.add_unless_repeated(sets := list(set_orders.problems(registry, scopes)))
        registry.lost += [one.partition(". ")[0] for one in sets]

    def step_ended(self) -> None:
        self.resume_sources(self._sources)
        self._differences.add([*self._lost_iterators(), *self.reentry.not_remade()])
        self._differences.add_unless_repeated(self.reentry.still_unmade())
        ahead = self.saved.get("ahead", {})
        for passes in self._place.loaders:
            if passes.name in ahead and passes.unfinished() and not (passes.ahead.held or passes.ahead.is_unsure):
                self._differences.add(
                    [
                        f"A wrapper seemed to hold batches of loader {passes.name!r} ahead of the step, and now does "
                        "not. Loop over the loader itself, and prefetch with num_workers and pin_memory."
                    ]
                )
