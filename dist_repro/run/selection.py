"""Chooses which of the script's variables a checkpoint holds.

The globals of the running functions' modules count, and so do those of the helper modules that these import from the
same folder or package. A value that the script computes from a model or an optimizer after `run.resume()`, such as a
first evaluation, is saved although training leaves it alone: a resumed script would compute it from other weights.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dist_repro import objects
from dist_repro.checkpoint import views
from dist_repro.checkpoint.encoding import can_store
from dist_repro.process import counters
from dist_repro.run.effects import Effects
from dist_repro.run.moments import ScriptState
from dist_repro.run.scopes import Globals, Scope, Stack, modules_of, own_classes
from dist_repro.state import iterators, recipes, signatures
from dist_repro.state.changes import Change
from dist_repro.state.search import Search, Unstorable
from dist_repro.state.sorts import Sort
from dist_repro.state.variables import Variables

#: The label of an iterator or an object that `run.steps` has been given, which no variable need hold.
SOURCE = "the source of run.steps() #{}"
#: Functions, each with the names that its code can still read.
Wanted = Sequence[tuple[Scope, Collection[str]]]


class _Variable(NamedTuple):
    label: str
    value: object
    #: Whether a loop around the steps assigns it, and whether any code may write into it.
    assigned: bool = False
    written: bool = True


class Selection:
    def __init__(self, variables: Variables, stack: Stack) -> None:
        self._variables, self._stack, self._effects = variables, stack, Effects(variables)
        self.modules: dict[str, Globals] = {}
        #: What the present `run.steps` loop takes its items from, where we cannot look inside.
        self.sources: list[object] = []
        #: By label, the listeners of a library's loop that is running. By id, the data that its driver sees to.
        self.given: dict[str, object] = {}
        self._data: dict[int, object] = {}
        #: The functions whose variables' first values are known.
        self._seen: set[str] = set()
        #: The variables that were computed from a model or an optimizer, after `resume` may have loaded it.
        self._from_state: set[str] = set()

    def learn(self, scopes: Sequence[Scope]) -> None:
        """Find the modules of these functions, and what they say of the user's packages and clocks."""
        for prefix, module in modules_of(scopes).items():
            known = self.modules.setdefault(prefix, module)
            known.used |= module.used
            known.written |= module.written
        self._variables.sorter.home.update(objects.package_of(scope.globals.get("__name__")) for scope in scopes)
        self._variables.timed.update(name for scope in scopes for name in scope.flow.timed)

    def start_over(self) -> None:
        """Take the variables as they will be at the next step for the first ones."""
        self._seen.clear()
        self._variables.first.clear()
        self._variables.identities.clear()

    def note_first(self, scopes: Sequence[Scope]) -> None:
        """Note how the variables stand that have not been seen yet."""
        variables, new = self._variables, [scope for scope in scopes if scope.prefix not in self._seen]
        if not new and (not self.sources or SOURCE.format(len(self.sources) - 1) in variables.first):
            return
        self.learn(new)
        search, seen = Search(variables), tuple(self._seen - {""})
        variables.set_early.update(name.rpartition(".")[2] for name in self._changed_at_top(scopes))
        for scope in new:
            self._note_set_from_state(scope, search)
        named = self._named([(scope, scope.flow.names) for scope in scopes])
        unseen = [one for one in named if one.label not in variables.first and not one.label.startswith(seen)]
        variables.add_first(
            search.met, {one.label: search.look(one.label, one.value, quick=not one.written) for one in unseen}
        )
        self._seen.update(scope.prefix for scope in scopes)

    def note_call(
        self, scopes: Sequence[Scope], listeners: Mapping[str, object], data: Sequence[object], *, is_first: bool
    ) -> None:
        """A library's loop begins. What the script has made since the first such loop may hold its results."""
        variables, self.given = self._variables, dict(listeners)
        self._data = {key: one for key, one in self._data.items() if counters.is_iterator(one)}
        self._data.update({id(one): one for one in data if type(one) not in signatures.SCALARS})
        self.note_first(scopes)
        search = Search(variables)
        for one in () if is_first else self._named([(scope, scope.flow.live(scope.offset)) for scope in scopes]):
            first = variables.first.get(one.label)
            if (first is None or first.identity != id(one.value)) and not can_store(one.value):
                variables.add_first(search.met, {one.label: search.look(one.label, one.value)})
                variables.note_results(one.label, variables.first[one.label])

    def unnamed(self) -> dict[str, object]:
        """By label, what is followed although no variable need hold it."""
        found = {SOURCE.format(index): source for index, source in enumerate(self.sources)}
        for name, entry in self._variables.registry.entries.items():
            found |= {f"the {role} of {name}": part for role, part in entry.replaceable().items()}
        return found | self.given

    def _changed_at_top(self, scopes: Sequence[Scope]) -> Iterator[str]:
        in_loop = False
        for scope in scopes:
            start = 0 if in_loop or not scope.loops else scope.loops[0].span.start
            in_loop |= bool(scope.loops)
            if in_loop:
                yield from self._effects.of(scope.since(start), scope.visible(), ())

    def _note_set_from_state(self, scope: Scope, search: Search) -> None:
        statements = scope.flow.between(0, scope.loops[0].span.start) if scope.loops else scope.since(0)
        loads = [one.start for one in statements if not one.mentions.isdisjoint(("resume", "load_state_dict"))]
        loaded_at = loads[0] if loads else scope.offset if self._stack.has_made_the_run(scope) else -1
        values = scope.visible()
        for statement in statements:
            assigns = statement.start > loaded_at and (statement.stores or statement.sets)
            if assigns and any(self._effects.reads(chain, values, search.is_trained) for chain in statement.chains):
                self._from_state.update(scope.prefix + name for name in statement.stores)
                self._variables.set_early.update(statement.sets)

    def _named(self, wanted: Wanted) -> Iterator[_Variable]:
        """Yield those of these functions' variables, and of the modules', that are not the launch's by their names."""
        written = {name for scope, _ in wanted for name in scope.flow.written}
        named: dict[str, _Variable] = {}
        for prefix, module in self.modules.items():
            for name in sorted(module.used & module.values.keys()):
                named[prefix + name] = _Variable(prefix + name, module.values[name], written=name in module.written)
        in_loop = False
        for scope, names in wanted:
            values, flow = scope.read(), scope.flow
            # All of a function that is called in a loop runs again in each round.
            assigned = flow.assigned if in_loop else flow.assigned_in(scope.loops[0]) if scope.loops else set()
            in_loop |= bool(scope.loops)
            classes = set() if scope.is_module else own_classes(values, scope.globals)
            from_the_start = {name for name in classes if scope.prefix + name in self._variables.first}
            for name in sorted(values.keys() & {*names, *from_the_start}):
                label = scope.prefix + name
                is_written = name in written or name in classes or (label in named and named[label].written)
                named[label] = _Variable(label, values[name], name in assigned, is_written)
            for name in {name for loop in scope.loops for name in set(loop.targets) - flow.assigned_in(loop)}:
                named.pop(scope.prefix + name, None)
        for label, one in named.items():
            name = label.rpartition(":")[2]
            is_hidden = name.startswith("__") or id(one.value) in self._data
            if not is_hidden and self._variables.follows("", name, one.value, self._variables.timed):
                yield one
        yield from (_Variable(label, value) for label, value in self.unnamed().items())

    def _without_flags(self, scope: Scope, names: Collection[str]) -> list[str]:
        """Leave out flags such as `warmed_up`, which guard a block that changes nothing else."""
        values, kept = scope.visible(), []
        for name in names:
            block = scope.flow.guarded_by(name) if type(values.get(name)) is bool else None
            if block is None or any(self._effects.of(block, values, set(names) - {name})):
                kept.append(name)
        return kept

    def _is_result(self, one: _Variable) -> bool:
        """Whether to save it even if it is as it was, since a resumed script may compute it otherwise."""
        if not one.assigned and one.label not in self._from_state:
            return False
        sort, size = self._variables.sorter.sort(one.value), signatures.measure(one.value)
        if one.label in self._from_state:
            is_built = sort is Sort.STATEFUL or recipes.name_of(one.value) is not None
            return is_built or type(one.value) is float or (sort is not Sort.VALUE and size != 0)
        return _is_order(one.value) or (
            sort in (Sort.VALUE, Sort.ARRAY) and size is not None and size <= signatures.SMALL
        )

    def changes(self, wanted: Wanted, *, everything: bool) -> ScriptState:
        """What training has changed in these variables. With `everything`, unchanged small values are included too."""
        variables, search = self._variables, Search(self._variables, everything=everything)
        found: dict[str, Change] = {}
        refusal = None
        named = self._named([(scope, self._without_flags(scope, names)) for scope, names in wanted])
        for one in sorted(named, key=lambda one: views.turn(one.value)):
            first = variables.first.get(one.label)
            if self._is_result(one):
                variables.changed.setdefault(one.label, False)
                first = None if one.label in self._from_state else first
            try:
                now = search.look(one.label, one.value, quick=not one.written)
                if change := search.change(one.label, one.value, first, now):
                    found[one.label] = change
            except Unstorable as error:
                refusal = refusal or _cannot_save(str(error), one)
        if not everything:
            variables.note(found)
        variables.forget_all_but(search.met)
        return ScriptState(None, found, refusal)

    def steering(self) -> set[str]:
        """The names of the variables and attributes that go into training itself, and not only into a log."""
        found, search = set[str](), Search(self._variables)
        for scope in self._stack.scopes():
            values = scope.visible()
            trained = [name for name in scope.flow.names if search.is_trained(values.get(name))]
            found |= scope.flow.feeding(["backward", "gradient", *trained])
        return found


def _is_order(value: Any) -> bool:
    """Whether it holds indices, as a shuffle gives them."""
    if type(value) is list:
        return bool(value) and type(value[0]) is int
    return signatures.is_array(value) and value.ndim == 1 and "int" in str(value.dtype)


def _cannot_save(what: str, variable: _Variable) -> str:
    if counters.is_iterator(variable.value) and iterators.repeats_a_loader(variable.value):
        return f"{variable.label} {iterators.REPEATS}"
    name = variable.label.rpartition(":")[2]
    return (
        f"Training changes what a checkpoint cannot store: {what}. Keep plain values there, or give its class "
        f"state_dict() and load_state_dict(). If it belongs to the launch, pass Run(..., exempt=({name!r},))."
    )
