"""Describes the script for a checkpoint: the point at which a resume will take it up, and its variables there."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from types import FrameType, GeneratorType

from dist_repro import objects
from dist_repro.process import counters
from dist_repro.process.bytecode import Kind
from dist_repro.process.flow import Loop
from dist_repro.run import moments
from dist_repro.run.effects import Effects
from dist_repro.run.moments import BATCH, OUTER, STEP, SavedMoment, ScriptState
from dist_repro.run.scopes import Scope, innermost_loop
from dist_repro.run.script import Script
from dist_repro.run.selection import Wanted
from dist_repro.state import iterators
from dist_repro.state.sorts import Sort


class Recording:
    def __init__(self, script: Script, *, everything: bool = False) -> None:
        """With `everything`, small values are included even if they have not changed."""
        self._script, self._variables, self._everything = script, script.variables, everything
        #: After `by_hand`: whether the loop has a next round, as opposed to a `break` that follows the save.
        self.goes_on = True

    def at_step(self) -> ScriptState:
        """The script as a step begins."""
        scopes = self._script.stack.scopes()
        return self._state(STEP, innermost_loop(scopes), [(one, one.flow.live(one.offset)) for one in scopes])

    def in_call(self, scopes: Sequence[Scope]) -> ScriptState:
        """The script while a library's loop runs, which these functions have called. A callback may be running too."""
        inner = self._script.stack.scopes()[len(scopes) :]
        skipped = [name for one in inner for name in self._rest_of_round(one, None, ())]
        wanted = [(one, one.flow.live(one.offset)) for one in scopes]
        return self._state(STEP, innermost_loop(scopes), wanted, skipped)

    def at_head(self, *, goes_on: bool, is_fresh: bool) -> ScriptState:
        """The script as the loop around the steps asks for an item. `goes_on` says that there will be one."""
        wanted, sort = [], self._variables.sorter.sort
        for scope in self._script.stack.scopes():
            values, names = scope.read(), scope.flow.live(scope.offset, goes_on=goes_on and scope.is_at_head)
            read_from = scope.loops[-1].source if scope.is_at_head else ()
            wanted.append(
                (scope, names | {n for n in read_from if sort(values.get(n)) in (Sort.ARRAY, Sort.CONTAINER)})
            )
        state = self._state(BATCH, self._script.loop, wanted)
        assert state.moment is not None
        for name in state.moment["between"] if is_fresh else ():
            del state.moment["targets"][name]  # they are left over from another loop
        return state

    def by_hand(self) -> ScriptState:
        """The script as the innermost loop that has steps in it, and is still open, will begin its next round."""
        script = self._script
        if not script.around_steps:
            return ScriptState()
        scopes, inner, held = script.stack.scopes(raised=True), list[Scope](), script.outermost
        if held and isinstance(held.source, FrameType) and not any(one.source is held.source for one in scopes):
            scopes.append(script.stack.scope(held.source, held.source.f_lasti, Counter()))
        known = {(scope.flow, loop) for scope in script.around_steps for loop in scope.loops}
        while scopes and not any((scopes[-1].flow, loop) in known for loop in scopes[-1].loops):
            inner.append(scopes.pop())
        if not scopes:
            return self._after_loops(inner)
        scope = scopes.pop()
        loops = [loop for loop in scope.loops if (scope.flow, loop) in known]
        rest = scope.flow.reachable([scope.flow.at(scope.offset).start])
        self.goes_on = scope.flow.at(loops[-1].span.start) in rest
        skipped = [name for one in inner for name in self._rest_of_round(one, None, ())]
        skipped += self._rest_of_round(scope, loops[-1], scope.flow.live(loops[-1].span.start) - self._variables.timed)
        return self._before_round(scopes, dataclasses.replace(scope, loops=loops), skipped)

    def _after_loops(self, running: Sequence[Scope]) -> ScriptState:
        """The outermost loop has ended. A script that is launched again comes back to its head."""
        sources = {scope.flow: scope.source for scope in [*running, *filter(None, [self._script.outermost])]}
        scopes = []
        for scope in self._script.around_steps:
            scopes.append(dataclasses.replace(scope, source=sources.get(scope.flow, {}), loops=scope.loops[:1]))
            if scope.loops:
                return self._before_round(scopes[:-1], scopes[-1], [])
        return self._state(OUTER, "", [(scope, scope.flow.live(scope.offset)) for scope in scopes[:1]])

    def _before_round(self, outer: Sequence[Scope], scope: Scope, skipped: list[str]) -> ScriptState:
        name, at_head = scope.name_of(scope.loops[-1]), dataclasses.replace(scope, offset=scope.loops[-1].span.start)
        wanted = [(one, one.flow.live(one.offset)) for one in [*outer, at_head]]
        return self._state(BATCH if name == self._script.loop else OUTER, name, wanted, skipped)

    def _rest_of_round(self, scope: Scope, loop: Loop | None, kept: Collection[str]) -> Iterator[str]:
        """Yield what a function would still change before this loop's next round, or before it returns."""
        here = scope.flow.at(scope.offset)
        if loop and here.start == loop.span.start:
            return
        rest = scope.flow.reachable(here.successors, until=[loop.span.start] if loop else [])
        rest = [one for one in rest if loop is None or one.start in loop.span]
        yield from (name for name in here.stores if name in kept)
        yield from Effects(self._variables).of(rest, scope.visible(), kept)
        if any(step.flow.at(step.offset) in rest for step in self._script.around_steps if step.flow is scope.flow):
            yield "all that more steps change"

    def _state(self, level: str, loop: str, wanted: Wanted, skipped: Sequence[str] = ()) -> ScriptState:
        state = self._script.selection.changes(wanted, everything=self._everything)
        moment = SavedMoment(
            level=level, loop=loop, targets={}, between=[], late=[], iterated=[], skipped=[], counts=[]
        )
        moment["skipped"] = list(dict.fromkeys([*skipped, *self._add_generators(state, wanted)]))
        for scope, _ in wanted:
            for one in scope.loops:
                name, is_between = scope.name_of(one), scope.is_at_head and one is scope.loops[-1]
                moment["targets"][name] = moments.targets_of(
                    scope, one, self._variables.exempt, only_numbers=is_between
                )
                if is_between:
                    moment["between"].append(name)
                    moment["iterated"] += sorted({scope.prefix + read for read in one.source} & state.variables.keys())
            for statement in scope.since(scope.loops[0].span.start) if scope.loops else ():
                if statement.kind is not Kind.NEXT:
                    moment["late"] += [*(scope.prefix + name for name in statement.stores), *statement.sets]
        return state._replace(moment=moment)

    def _add_generators(self, state: ScriptState, wanted: Wanted) -> Iterator[str]:
        """Add the numbers that generators around our loaders count with. Yield those that the next item changes."""
        held = list(self._script.selection.sources)
        for scope, _ in wanted:
            held += map(scope.read().get, scope.flow.names)
        for source in (one for outer in filter(counters.is_iterator, held) for one in counters.sources(outer)):
            is_waiting = type(source) is GeneratorType and source.gi_frame and not source.gi_running
            if (
                not is_waiting
                or objects.is_machinery(source.gi_frame.f_globals)
                or not iterators.reads_a_loader(source)
            ):
                continue
            scope = self._script.stack.scope(source.gi_frame, max(0, source.gi_frame.f_lasti), Counter())
            names = scope.flow.assigned_in(scope.loops[0]) & scope.flow.live(scope.offset) if scope.loops else set()
            names -= scope.flow.timed.union(*(loop.targets for loop in scope.loops))
            numbers = {
                name: value for name, value in scope.read().items() if name in names and type(value) in (int, float)
            }
            state.variables.update({scope.prefix + name: ("value", value) for name, value in numbers.items()})
            if numbers and not source.gi_yieldfrom:
                yield from self._rest_of_round(scope, scope.loops[-1], numbers)
