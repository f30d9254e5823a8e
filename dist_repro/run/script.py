"""Follows the script around a run's steps, and reads its variables for a checkpoint.

It looks only when a loop begins and when the run saves, and never in each step.
"""

from __future__ import annotations

import dataclasses
from collections import ChainMap, Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

from dist_repro import objects
from dist_repro.process import counters
from dist_repro.process.bytecode import Kind
from dist_repro.process.flow import Loop
from dist_repro.run import moments
from dist_repro.run.effects import Effects
from dist_repro.run.moments import BATCH, OUTER, STEP, SavedMoment, ScriptState
from dist_repro.run.scopes import Globals, Scope, Stack, innermost_loop, modules_of
from dist_repro.state import iterators, signatures
from dist_repro.state.registry import Registry
from dist_repro.state.sorts import Sort
from dist_repro.state.variables import SMALL, Change, Search, Unstorable, Variables

#: The label of an iterator or an object that `run.steps` has been given, which no variable need hold.
SOURCE = "the source of run.steps() #{}"


class Variable(NamedTuple):
    label: str
    value: object
    #: Whether a loop around the steps assigns it, and whether any code may write into it.
    assigned: bool = False
    written: bool = True


class Script:
    def __init__(self, registry: Registry, exempt: Collection[str]) -> None:
        self.stack, self.variables = Stack(), Variables(registry, exempt)
        self.modules: dict[str, Globals] = {}
        #: What the present `run.steps` loop takes its items from, where we cannot look inside.
        self.sources: list[object] = []
        #: Where the steps are taken, without the frames.
        self._around_steps: list[Scope] = []
        #: The function with the outermost loop. A save may come after it has returned.
        self._outermost: Scope | None = None
        self._lasting: Scope | None = None
        self._seen: set[str] = set()

    @property
    def loop(self) -> str:
        """The name of the loop around the steps."""
        return innermost_loop(self._around_steps)

    @property
    def is_following(self) -> bool:
        """Whether the steps come from a loop of the script's own."""
        return bool(self._around_steps)

    def is_open(self, loop: str) -> bool:
        return any(scope.name_of(one) == loop for scope in self.stack.scopes(raised=True) for one in scope.loops)

    @property
    def is_nested(self) -> bool:
        """Whether there is a loop around the loop around the steps."""
        return not self.is_outermost(self.loop)

    def is_outermost(self, loop: str) -> bool:
        return next((scope.name_of(scope.loops[0]) for scope in self._around_steps if scope.loops), "") == loop

    # Following

    def visit(self, scopes: Sequence[Scope]) -> None:
        """Note that steps are taken from here, and how the variables stand that have not been seen yet."""
        self._around_steps = [dataclasses.replace(scope, source={}) for scope in scopes]
        outermost = next((scope for scope in scopes if scope.loops), None)
        # Holding a frame holds the run. The function that has made the run is still running when it closes it.
        if outermost and (self.stack.has_made_the_run(outermost) or outermost.is_at_head) and not outermost.is_module:
            outermost = outermost if len(outermost.loops) > 1 and not self.stack.has_made_the_run(outermost) else None
        self._outermost = self._lasting = outermost
        if new := [scope for scope in scopes if scope.prefix not in self._seen]:
            self.learn(new)
            self.variables.set_early.update(name.rpartition(".")[2] for name in self._changed_at_top(scopes))
        if new or len(self.sources) > sum(label.startswith(SOURCE[:-2]) for label in self.variables.first):
            search = Search(self.variables)
            seen, named = tuple(self._seen - {""}), self._variables([(scope, scope.flow.names) for scope in scopes])
            unseen = [one for one in named if one.label not in self.variables.first and not one.label.startswith(seen)]
            self.variables.add_first(
                search, {one.label: search.look(one.label, one.value, quick=not one.written) for one in unseen}
            )
            self._seen.update(scope.prefix for scope in scopes)

    def _changed_at_top(self, scopes: Sequence[Scope]) -> Iterator[str]:
        in_loop = False
        for scope in scopes:
            start = 0 if in_loop or not scope.loops else scope.loops[0].span.start
            in_loop |= bool(scope.loops)
            top = scope.flow.between(start, scope.flow.at(scope.offset).start) if in_loop else []
            yield from Effects(self.variables).of(top, ChainMap(dict(scope.read()), scope.globals), ())

    def learn(self, scopes: Sequence[Scope]) -> None:
        """Find the modules of these functions, and what they say of the user's packages and clocks."""
        self.modules.update(modules_of(scopes))
        self.variables.sorter.home.update(objects.package_of(scope.globals.get("__name__")) for scope in scopes)
        self.variables.timed.update(name for scope in scopes for name in scope.flow.timed)

    def start_over(self) -> None:
        """Take the variables as they will be at the next step for the first ones."""
        self._seen.clear()
        self.variables.first.clear()
        self.variables.identities.clear()

    def hold_outermost(self) -> None:
        """Keep the outermost loop's variables for a save that may be made only as the process ends."""
        self._outermost = next((scope for scope in self.stack.scopes() if scope.loops), None)

    def let_go(self) -> None:
        """That save has been made."""
        self._outermost = self._lasting

    def loop_ended(self) -> None:
        """Keep the variables as they are now, if the loop of ours that has just ended is the outermost."""
        self.sources = []
        scope = next((scope for scope in self._around_steps if scope.loops), None)
        if scope is None or (len(scope.loops) > 1 and scope.is_at_head and self._outermost):
            return
        for running in self.stack.scopes():
            if running.flow is scope.flow and not (running.loops and running.loops[-1] != scope.loops[0]):
                wanted, sorter = scope.flow.live(scope.loops[0].span.start), self.variables.sorter
                values = {n: v for n, v in running.read().items() if n in wanted and sorter.sort(v) is not Sort.LAUNCH}
                if not scope.is_module or running.is_at_head:
                    self._outermost = dataclasses.replace(scope, source=values, loops=[])

    def forget(self) -> None:
        self._around_steps, self._outermost, self._lasting, self.sources = [], None, None, []

    # Reading

    def _variables(self, wanted: Sequence[tuple[Scope, Collection[str]]]) -> Iterator[Variable]:
        """Yield those of these functions' variables and of the modules' that are training's."""
        flows = [scope.flow for scope, _ in wanted]
        written = {name for flow in flows for name in flow.written}
        named: dict[str, tuple[str, Variable]] = {}
        for prefix, module in self.modules.items():
            for name in sorted(module.used & module.values.keys()):
                named[prefix + name] = name, Variable(prefix + name, module.values[name])
        in_loop = False
        for scope, names in wanted:
            values, assigned = scope.read(), {n for loop in scope.loops[:1] for n in scope.flow.assigned_in(loop)}
            if in_loop:  # all of this function runs again in each round
                assigned |= {name for one in scope.flow.statements for name in one.stores}
            in_loop |= bool(scope.loops)
            targets = {name for loop in scope.loops for name in set(loop.targets) - scope.flow.assigned_in(loop)}
            for name in sorted(name for name in names if name in values):
                label = scope.prefix + name
                is_written = name in written or (label in named and name in self.modules[scope.prefix].used)
                named[label] = name, Variable(label, values[name], name in assigned, is_written)
            for name in targets:
                named.pop(scope.prefix + name, None)
        for name, one in named.values():
            if not name.startswith("__") and self.variables.follows("", name, one.value, self.variables.timed):
                yield one
        yield from (Variable(SOURCE.format(index), source) for index, source in enumerate(self.sources))

    def _is_for_the_launch(self, scope: Scope, name: str, values: Mapping[str, object]) -> bool:
        """Whether it is a flag such as `warmed_up`, which guards a block that changes nothing else."""
        block = scope.flow.guarded_by(name) if type(values.get(name)) is bool else None
        if block is None:
            return False
        kept = scope.flow.live(scope.offset) - {name}
        return not any(Effects(self.variables).of(block, ChainMap(dict(values), scope.globals), kept))

    def _set_from_state(self, scope: Scope, values: Mapping[str, object], search: Search) -> set[str]:
        """The variables that are computed from a model or an optimizer after `resume` may have loaded it."""
        trained = {name for name, value in values.items() if search.is_trained(value)}
        statements = [one for one in scope.flow.statements if one.start < scope.offset]
        loaded = [one.start for one in statements if not one.mentions.isdisjoint(("resume", "load_state_dict"))]
        start = loaded[0] if loaded else scope.offset if self.stack.has_made_the_run(scope) else -1
        end = scope.loops[0].span.start if scope.loops else scope.offset
        later = [one for one in statements if start < one.start < end]
        return {scope.prefix + name for one in later if not trained.isdisjoint(one.reads) for name in one.stores}

    def _is_result(self, variable: Variable, *, any_size: bool) -> bool:
        """Whether to save it even if it is as it was, since a resumed script may compute it otherwise."""
        sort, size = self.variables.sorter.sort(variable.value), signatures.measure(variable.value)
        if any_size:
            return type(variable.value) is float or sort is Sort.STATEFUL or (sort is not Sort.VALUE and size != 0)
        return _is_order(variable.value) or (sort in (Sort.VALUE, Sort.ARRAY) and size is not None and size <= SMALL)

    def _changes(self, wanted: Sequence[tuple[Scope, Collection[str]]], *, everything: bool) -> ScriptState:
        variables, search = self.variables, Search(self.variables, everything=everything)
        found: dict[str, Change] = {}
        chosen, forced, refusal = [], set[str](), None
        for scope, names in wanted:
            values = scope.read()
            values = {name: values[name] for name in names if name in values}
            chosen.append((scope, [name for name in values if not self._is_for_the_launch(scope, name, values)]))
            forced |= self._set_from_state(scope, scope.read(), search)
        for one in self._variables(chosen):
            is_forced = (one.assigned or one.label in forced) and self._is_result(one, any_size=one.label in forced)
            first = None if is_forced and one.label in forced else variables.first.get(one.label)
            if is_forced:
                variables.changed.setdefault(one.label, False)
            try:
                now = search.look(one.label, one.value, quick=not one.written)
                if change := search.change(one.label, one.value, first, now):
                    found[one.label] = change
            except Unstorable as error:
                refusal = refusal or _cannot_save(str(error), one)
        if not everything:
            variables.note(found)
        variables.forget_all_but(search)
        return ScriptState(None, found, refusal)

    def _suspended(self, state: ScriptState, scopes: Sequence[Scope]) -> Iterator[str]:
        """Add the numbers that generators around our loaders count with. Yield those that the next item changes."""
        held = [*self.sources, *(value for scope in scopes if not scope.is_module for value in scope.read().values())]
        held += [
            module.values.get(name)
            for scope in scopes
            if scope.is_module
            for module in [self.modules[scope.prefix]]
            for name in scope.flow.names
        ]
        for outer in filter(counters.is_iterator, held):
            for source in counters.sources(outer):
                is_ours = type(source) is GeneratorType and source.gi_frame and not source.gi_running
                if is_ours and iterators.reads_a_loader(source) and not objects.is_machinery(source.gi_frame.f_globals):
                    yield from self._counters_of(state, source.gi_frame, is_delegating=bool(source.gi_yieldfrom))

    def _counters_of(self, state: ScriptState, frame: FrameType, *, is_delegating: bool) -> Iterator[str]:
        scope = self.stack.scope(frame, max(0, frame.f_lasti), Counter())
        counting = {name for loop in scope.loops[:1] for name in scope.flow.assigned_in(loop)}
        counting -= {name for loop in scope.loops for name in loop.targets}
        values = {n: v for n, v in scope.read().items() if n in counting & scope.flow.live(scope.offset)}
        numbers = {n: v for n, v in values.items() if type(v) in (int, float) and n not in scope.flow.timed}
        state.variables.update({scope.prefix + name: ("value", value) for name, value in numbers.items()})
        if numbers and not is_delegating:
            yield from self._rest_of_round(scope, scope.loops[-1], numbers)

    def _rest_of_round(self, scope: Scope, loop: Loop | None, kept: Collection[str]) -> Iterator[str]:
        """Yield what a function would still change before this loop's next round, or before it returns."""
        here = scope.flow.at(scope.offset)
        if loop and here.start == loop.span.start:
            return
        rest = scope.flow.reachable(here.successors, until=loop.span.start if loop else None)
        rest = [one for one in rest if loop is None or one.start in loop.span]
        yield from (name for name in here.stores if name in kept)
        yield from Effects(self.variables).of(rest, ChainMap(dict(scope.read()), scope.globals), kept)
        if any(
            one.start == step.flow.at(step.offset).start
            for one in rest
            for step in self._around_steps
            if step.flow is scope.flow
        ):
            yield "the steps that follow"

    def ends_its_round(self) -> bool:
        """Whether the innermost loop's body has no more code."""
        for scope in self.stack.scopes()[-1:]:
            head = scope.loops[-1].span.start if scope.loops else None
            rest = scope.flow.reachable(scope.flow.at(scope.offset).successors, until=head)
            return head is not None and not any(statement.chains for statement in rest)
        return False

    # Moments

    def at_step(self, *, everything: bool = False) -> ScriptState:
        """The script as a step begins. With `everything`, unchanged numbers are included too."""
        scopes = self.stack.scopes()
        wanted = [(scope, scope.flow.live(scope.offset)) for scope in scopes]
        return self._state(STEP, innermost_loop(scopes), wanted, everything=everything)

    def at_head(self, *, goes_on: bool, is_fresh: bool, everything: bool = False) -> ScriptState:
        """The script as the loop around the steps asks for an item. `goes_on` says that there will be one."""
        scopes = self.stack.scopes()
        wanted = []
        for scope in scopes:
            values, names = scope.read(), scope.flow.live(scope.offset, goes_on=goes_on and scope.is_at_head)
            read_from = scope.loops[-1].source if scope.is_at_head else ()
            iterated = [
                n for n in read_from if self.variables.sorter.sort(values.get(n)) in (Sort.ARRAY, Sort.CONTAINER)
            ]
            wanted.append((scope, names.union(iterated)))
        state = self._state(BATCH, self.loop, wanted, everything=everything)
        if is_fresh and state.moment:
            for name in state.moment["between"]:
                del state.moment["targets"][name]
        return state

    def by_hand(self) -> ScriptState:
        """The script as the innermost loop that has steps in it, and is still open, will begin its next round."""
        if not self._around_steps:
            return ScriptState()
        scopes, inner = self.stack.scopes(raised=True), list[Scope]()
        held = self._outermost
        if held and isinstance(held.source, FrameType) and not any(one.source is held.source for one in scopes):
            scopes.append(self.stack.scope(held.source, held.source.f_lasti, Counter()))
        known = {(scope.flow, loop) for scope in self._around_steps for loop in scope.loops}
        while scopes and not any((scopes[-1].flow, loop) in known for loop in scopes[-1].loops):
            inner.append(scopes.pop())
        if not scopes:
            return self._after_loops(inner[::-1])
        scope = scopes.pop()
        loops = [loop for loop in scope.loops if (scope.flow, loop) in known]
        live = scope.flow.live(loops[-1].span.start)
        skipped = [name for one in inner for name in self._rest_of_round(one, None, ())]
        skipped += self._rest_of_round(scope, loops[-1], live - self.variables.timed)
        return self._before_round(scopes, dataclasses.replace(scope, loops=loops), skipped)

    def _after_loops(self, running: Sequence[Scope]) -> ScriptState:
        """The outermost loop has ended. A script that is launched again comes back to its head."""
        sources = {scope.flow: scope.source for scope in [*running, *filter(None, [self._outermost])]}
        scopes = []
        for scope in self._around_steps:
            scopes.append(dataclasses.replace(scope, source=sources.get(scope.flow, {}), loops=scope.loops[:1]))
            if scope.loops:
                return self._before_round(scopes[:-1], scopes[-1], [])
        return self._state(OUTER, "", [(scope, scope.flow.live(scope.offset)) for scope in scopes[:1]])

    def _before_round(self, outer: Sequence[Scope], scope: Scope, skipped: list[str]) -> ScriptState:
        head, name = scope.loops[-1].span.start, scope.name_of(scope.loops[-1])
        wanted = [(one, one.flow.live(one.offset)) for one in outer]
        wanted.append((dataclasses.replace(scope, offset=head), scope.flow.live(head)))
        return self._state(BATCH if name == self.loop else OUTER, name, wanted, skipped)

    def _state(
        self,
        level: str,
        loop: str,
        wanted: Sequence[tuple[Scope, Collection[str]]],
        skipped: Sequence[str] = (),
        *,
        everything: bool = False,
    ) -> ScriptState:
        state, scopes = self._changes(wanted, everything=everything), [scope for scope, _ in wanted]
        skipped = list(dict.fromkeys([*skipped, *self._suspended(state, scopes)]))
        moment = SavedMoment(
            level=level, loop=loop, targets={}, between=[], late=[], iterated=[], skipped=skipped, counts=[]
        )
        for scope in scopes:
            for one in scope.loops:
                between = scope.is_at_head and one is scope.loops[-1]
                exempt = self.variables.exempt
                moment["targets"][scope.name_of(one)] = moments.targets_of(scope, one, exempt, only_numbers=between)
                moment["between"] += [scope.name_of(one)] * between
                moment["iterated"] += [scope.prefix + name for name in sorted(one.source) if between]
            top = (
                scope.flow.between(scope.loops[0].span.start, scope.flow.at(scope.offset).start) if scope.loops else []
            )
            for statement in top:
                if statement.kind is not Kind.NEXT:
                    moment["late"] += [*(scope.prefix + name for name in statement.stores), *statement.sets]
        moment["iterated"] = [label for label in moment["iterated"] if label in state.variables]
        return state._replace(moment=moment)

    def steering(self) -> set[str]:
        """The names of the variables and attributes that go into training itself, and not only into a log."""
        found, search = set[str](), Search(self.variables)
        for scope in self.stack.scopes():
            trained = [name for name, value in scope.read().items() if search.is_trained(value)]
            found |= scope.flow.feeding(["backward", "gradient", *trained])
        return found


def _is_order(value: Any) -> bool:
    """Whether it holds indices, as a shuffle gives them."""
    if type(value) is list:
        return bool(value) and type(value[0]) is int
    return signatures.is_array(value) and value.ndim == 1 and "int" in str(value.dtype)


def _cannot_save(what: str, variable: Variable) -> str:
    if counters.is_iterator(variable.value) and iterators.repeats_a_loader(variable.value):
        return f"{variable.label} {iterators.REPEATS}"
    name = variable.label.rpartition(":")[2]
    return (
        f"Training changes what a checkpoint cannot store: {what}. Keep plain values there, or give its class "
        f"state_dict() and load_state_dict(). If it belongs to the launch, pass Run(..., exempt=({name!r},))."
    )
