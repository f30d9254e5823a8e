"""Makes a resumed script the saved program again, when it has come back to the point at which that was saved.

On its way there the script may read its variables, so they are put back each time that it hands us control. Whatever
it does to them and to `state` meanwhile is undone as it arrives.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Callable

from dist_repro.checkpoint.unpacking import Missing
from dist_repro.job import current
from dist_repro.process.bytecode import Kind
from dist_repro.rng.portable import get_rng_state, set_rng_state
from dist_repro.run import moments
from dist_repro.run.moments import OUTER, STEP, SavedMoment
from dist_repro.run.scopes import Scope
from dist_repro.run.script import Script
from dist_repro.run.selection import SOURCE
from dist_repro.state.changes import Change, copy_for_script, of_values
from dist_repro.state.inspection import synchronized
from dist_repro.state.putting_back import ABSENT, PuttingBack
from dist_repro.state.search import Search
from dist_repro.state.signatures import is_number
from dist_repro.state.sorts import Sort
from dist_repro.state.undoing import Undo
from dist_repro.trace import fingerprints

logger = logging.getLogger("dist_repro")

#: Some variables, and what assigns them.
_Place = tuple[Mapping[str, object], Callable[[dict[str, object]], None]]

_BUILD_IT = (
    "and a checkpoint holds no code to make it from. Make it in every launch, as with `if epoch >= 3` in place of "
    "`if epoch == 3`. If it belongs to the launch, name it in Run(..., exempt=...)."
)


def _differ(saved: object, present: object) -> bool:
    return fingerprints.of(saved).result() != fingerprints.of(present).result()


def _too_late(name: str) -> str:
    return (
        f"`{name}` was set anew after the resume, and was used before it could be put back. Loop with "
        "`for epoch in run.epochs(total):`, and keep a call that takes steps in a statement of its own."
    )


def _is_remade(label: str, old: object, scopes: Sequence[Scope]) -> bool:
    """Whether the top of the loop has given a variable a new value, without reading the old one."""
    for scope in (one for one in scopes if one.loops and label.startswith(one.prefix)):
        name = label.removeprefix(scope.prefix)
        first = next((one for one in scope.since(scope.loops[0].span.start) if name in {*one.stores, *one.reads}), None)
        if first and name not in first.reads and scope.read().get(name) is not old:
            return True
    return False


class Reentry:
    def __init__(
        self, script: Script, moment: SavedMoment, changes: dict[str, Change], undo: Undo | None, steps_done: int
    ) -> None:
        """With no `undo`, the run starts from another run's checkpoint, and what the script does to `state` stays."""
        self.moment, self.changes, self.undo = moment, changes, undo
        self._script, self.steps_done = script, steps_done
        self._rng = get_rng_state()
        #: By function, where it stood when its variables were last put back.
        self._offsets: dict[str, int] = {}
        #: The functions whose modules have been looked up, and the generators whose counters have been put back.
        self._learnt: set[str] = set()
        self._counted: set[str] = set()
        #: What the script lacks, as found at its arrival.
        self.missing: list[str] = []
        #: By label, the `PuttingBack.unmade` in it.
        self._unmade: dict[str, dict[str, list[str]]] = {}
        #: By label, what the top of the loop has yet to replace, and what to say if it does not.
        self._postponed: dict[str, tuple[object, str]] = {}
        script.selection.start_over()
        script.variables.note(changes)

    def keep_generators(self) -> None:
        """Take the global generators as they are now for the saved ones."""
        self._rng = get_rng_state()

    def _saved_loop(self, scopes: Sequence[Scope]) -> tuple[Scope, range] | None:
        found = ((one, loop.span) for one in scopes for loop in one.loops if one.name_of(loop) == self.moment["loop"])
        return next(found, None)

    def is_at_head(self, scopes: Sequence[Scope]) -> bool:
        """Whether the saved loop is asking for an item, and the checkpoint is from just there."""
        scope, span = self._saved_loop(scopes) or (None, range(0))
        return self.moment["level"] != STEP and bool(scope and scope.flow.at(scope.offset).start == span.start)

    def has_passed(self, scopes: Sequence[Scope]) -> bool:
        """Whether a round of the saved loop has begun unseen, as in one over a `range`. That code runs only once."""
        return self.moment["level"] != STEP and self._saved_loop(scopes) is not None and not self.is_at_head(scopes)

    def on_the_way(self, scopes: Sequence[Scope]) -> None:
        """The script has handed us control. It is not collective."""
        offsets = {scope.prefix: scope.offset for scope in scopes}
        if not self.has_passed(scopes) and not offsets.items() <= self._offsets.items():
            self._offsets.update(offsets)
            early = {label: one for label, one in self.changes.items() if label not in self.moment["late"]}
            self._put_back(scopes, early, skipped=self.moment["late"])

    def arrive(self, call: str, scopes: Sequence[Scope]) -> None:
        """Collective: the script is where it was saved, or has just gone past there."""
        undone: list[str] = []
        differing = list(moments.differing_targets(self.moment, scopes, self._script.variables.exempt))
        if self.has_passed(scopes) or (self.moment["level"] == OUTER and not self.is_at_head(scopes)):
            self.missing = list(self._catch_up(scopes))
        else:
            if any(tag == "iterator" for tag, _ in self.changes.values()):  # running one on may change the rest
                self._put_back(scopes, self.changes)
            differing += self.stale_on_the_stack(scopes[:-1])
            undone = self.undo.apply(call) if self.undo else []
            self.missing = self._put_back(scopes, self.changes)
            if self.undo:
                set_rng_state(self._rng)
        self.missing[:0] = differing
        if skipped := self.moment["skipped"]:
            self.missing.append(
                f"After the save, the loop's body went on to change {', '.join(skipped[:4])}, and a resume cannot "
                "begin in the middle of that body. Save at its end."
            )
        self._tell(undone)

    def stale_on_the_stack(self, scopes: Sequence[Scope]) -> Iterator[str]:
        """In `total += train()`, Python has read `total` before the call, and putting it back now would be too late."""
        for scope in scopes:
            statement = scope.flow.at(scope.offset)
            name = statement.chains[0][0] if statement.chains else ""
            tag, saved = of_values(self.changes.get(scope.prefix + name, ("", None)))
            if name in statement.stores and tag == "value" and _differ(saved, scope.read().get(name)):
                yield _too_late(name)

    def undo_steps(self, changes: dict[str, Change]) -> None:
        """Put the variables back at once, after steps that were taken only for the trace."""
        self._put_back(self._script.stack.scopes(), changes)

    def _tell(self, undone: list[str]) -> None:
        names = [label for label, (tag, _) in self.changes.items() if tag != "shared"]
        said = [f"put back {', '.join(names)}"] if names else []
        said += [f"undid what the script has done to {', '.join(undone)} since"] if undone else []
        if said and current().rank == 0:
            logger.warning("dist_repro: the resume at step %d %s.", self.steps_done, ", and ".join(said))

    def in_generators(self, scopes: Sequence[Scope]) -> None:
        """Put back the counters of the generators that are opening a loader's pass, once for each."""
        generators = [scope for scope in scopes if scope.is_generator and scope.prefix not in self._counted]
        self._counted.update(scope.prefix for scope in generators)
        own = {
            label: one for label, one in self.changes.items() if label.startswith(tuple(s.prefix for s in generators))
        }
        self._put_back(generators, own)

    def _catch_up(self, scopes: Sequence[Scope]) -> Iterator[str]:
        """Put back the variables that the script has set up since we last had control, unless it has used them."""
        scope, span = self._saved_loop(scopes) or (None, range(0))
        stale = set(self.moment["late"])
        for one in scopes:
            start = self._offsets.get(one.prefix)
            since = one.flow.between(one.flow.at(start or 0).start, span.start if one is scope else one.offset)
            stale |= {one.prefix + name for statement in since for name in statement.stores}
            stale |= {one.prefix + name for name in one.flow.names if start is None and not one.is_module}
        changes = {label: change for label, change in self.changes.items() if label in stale}
        if scope is not None:
            values = scope.read()
            top = scope.since(span.start)
            used = {name for one in top if one.stores or one.sets for name in one.reads}
            used |= {one.chains[0][0] for one in top if one.kind is Kind.CALL and one.chains}
            for name in sorted(used | {name for one in top for name in one.stores}):
                change = changes.pop(scope.prefix + name, None)
                if change and (change[0] != "value" or _differ(change[1], values.get(name))):
                    yield _too_late(name)
            for inner in scopes[scopes.index(scope) + 1 :]:  # the functions that have been passed a number
                for name, value in inner.read().items():
                    if scope.prefix + name in changes and value is values.get(name) and is_number(value):
                        changes[inner.prefix + name] = changes[scope.prefix + name]
        yield from self._put_back(scopes, changes)

    def _called_since(self, scopes: Sequence[Scope]) -> set[str]:
        """The functions that were not running at the save. What they have been passed is their callers'."""
        saved = [*self.changes, *self.moment["targets"]]
        inner = [scope.prefix for scope in scopes[1:] if not scope.is_module and self.moment["level"] == OUTER]
        return {prefix for prefix in inner if not any(label.startswith(prefix) for label in saved)}

    def _places(self, scopes: Sequence[Scope]) -> dict[str, _Place]:
        """By prefix, the variables that are in reach."""
        selection = self._script.selection
        places: dict[str, _Place] = {
            prefix: (one.values, one.values.update) for prefix, one in selection.modules.items()
        }
        places |= {scope.prefix: (scope.read(), scope.write) for scope in scopes if not scope.is_module}
        sources, given = selection.unnamed(), selection.given
        places[SOURCE] = sources, lambda new: given.update({label: new[label] for label in new if label in given})
        return places

    def not_remade(self) -> list[str]:
        """Call it after the first step. No repeated step clears these, since only an evaluation may use them."""
        scopes = self._script.stack.scopes() if self._postponed else []
        return [text for label, (old, text) in self._postponed.items() if not _is_remade(label, old, scopes)]

    def still_unmade(self) -> Iterator[str]:
        """Call it after the first step, in which the script has had its chance to make the functions that it lacked."""
        for label, unmade in (pair for pair in self._unmade.items() if pair[1]):
            places, (prefix, colon, name) = self._places(self._script.stack.scopes()), label.rpartition(":")
            if label in places[SOURCE][0] or prefix + colon in places:
                search = Search(self._script.variables)
                value = (
                    places[SOURCE][0].get(label) if label in places[SOURCE][0] else places[prefix + colon][0].get(name)
                )
                search.look(label, value, quick=True)
                made = [seen.signature for _, seen, _ in search.met.values() if seen.sort is Sort.CODE]
                lacking = {where: one[1].partition("[")[0] for where, one in unmade.items() if one not in made}
                yield from (f"In the saved run {where} was {what}, {_BUILD_IT}" for where, what in lacking.items())

    @synchronized()
    def _put_back(
        self, scopes: Sequence[Scope], changes: Mapping[str, Change], *, skipped: Collection[str] = ()
    ) -> list[str]:
        """Apply a copy of the changes to those of the variables that are in reach. Returns what is missing."""
        script, missing = self._script, []
        if not changes:
            return []
        if new := [scope for scope in scopes if scope.prefix not in self._learnt]:
            script.selection.learn(new)
            self._learnt.update(scope.prefix for scope in new)
        places = self._places(scopes)
        sources = places[SOURCE][0]
        functions = {scope.prefix: scope.flow.variables for scope in scopes if not scope.is_module}
        borrowers = self._called_since(scopes)
        present = [value for prefix in places.keys() - {*borrowers, SOURCE} for value in places[prefix][0].values()]
        present += script.selection.sources
        putting = PuttingBack(script.variables, self.steps_done, present)
        putting.in_reach = {
            prefix + name: value for prefix in places.keys() - {SOURCE} for name, value in places[prefix][0].items()
        }
        putting.skipped, putting.is_early = skipped, self.moment["level"] == OUTER
        for label, change in changes.items():  # a variable that is meant to hold another's object may share it
            prefix, colon, name = label.rpartition(":")
            if change[0] in ("alias", "shared") and prefix + colon in places:
                putting.holders[id(places[prefix + colon][0].get(name))] -= 1
        for label, change in copy_for_script(changes, script.variables.registry.meshes).items():
            prefix, colon, name = label.rpartition(":")
            if label in sources:
                name, (values, write) = label, places[SOURCE]
            elif prefix + colon in places and name.isidentifier() and name not in script.variables.exempt:
                values, write = places[prefix + colon]
            else:
                continue
            if name not in functions.get(prefix + colon, [name]) and label not in sources:
                continue  # the script has been edited
            try:
                before = values.get(name, ABSENT)
                value = putting.value(label, before, change, in_place=label in self.moment["iterated"])
            except Missing as error:
                text = f"In the saved run {error}, {_BUILD_IT}"
                if putting.is_early and change[0] in ("code", "recipe"):
                    self._postponed[label] = before, text
                else:
                    missing.append(text)
                continue
            self._postponed.pop(label, None)
            self._unmade[label], putting.unmade = putting.unmade, {}
            if value is not before and value is not ABSENT:
                write({name: value})
        return missing
