"""Notices an iterator in an attribute that the user's code takes items from, and that a resume has not moved on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.process.flow import flow_of
from dist_repro.process.steps import Observer, Outcome, Step
from dist_repro.run.differences import Differences
from dist_repro.run.guide import Guide
from dist_repro.run.loop_place import LoopPlace
from dist_repro.run.scopes import Scope
from dist_repro.state import iterators
from dist_repro.state.inspection import INSPECTORS
from dist_repro.state.registry import Registry, path
from dist_repro.state.sorts import Sort

_DEPTH = 4


class HeldIterators(Observer):
    """It looks after a resume's first step, since the code may make the iterator only when it needs an item."""

    def __init__(self, registry: Registry, guide: Guide, place: LoopPlace, differences: Differences) -> None:
        self._registry, self._script, self._place, self._differences = registry, guide.script, place, differences
        self._is_in_pass = False
        #: From a resume to the end of its first step: the iterators as it was made, and as that step began.
        self._at_resume: list[object] | None = None
        self._at_step: list[object] = []

    def restart(self) -> None:
        self._at_resume = [node.value for node in self._lost(self._script.stack.scopes())]
        self._is_in_pass = any(passes.unfinished() for passes in self._place.loaders)

    def before_step(self, step: Step) -> None:
        if self._at_resume is not None:
            self._at_step = [node.value for node in self._lost(self._script.stack.scopes())]

    def after_step(self, step: Step) -> None:
        if self._at_resume is None or step.outcome is Outcome.RAISED:
            return
        is_in_loop = self._place.began_at < step.number if step.of_script else self._is_in_pass
        new = set() if is_in_loop else set(map(id, self._at_step)) - set(map(id, self._at_resume))
        self._at_resume, self._at_step, scopes = None, [], self._script.stack.scopes()
        self._differences.add_unless_repeated(
            f"{node.path} is a {type(node.value).__name__}, which has started over, and which we cannot move on. Take "
            "its items from a list, or from a dist_repro.torch.DataLoader that training itself reads."
            for node in self._lost(scopes)
            if self._starts_over(node, scopes, is_new=id(node.value) in new)
        )

    def _attributes(self, node: objects.Node[str]) -> Iterator[tuple[str, object]]:
        variables = self._script.variables
        is_dataset = any(inspector.is_part(node.value) for inspector in INSPECTORS.active())  # its loader moves it on
        if variables.sorter.is_users(type(node.value)) and not is_dataset:
            found = objects.followed_attributes(node.value).items()
            yield from ((f".{name}", one) for name, one in found if variables.follows(node.path, name, one, ()))

    def _lost(self, scopes: Sequence[Scope]) -> Iterator[objects.Node[str]]:
        """The iterators in attributes that no checkpoint holds."""
        roots = [(scope.prefix + name, value) for scope in scopes for name, value in scope.read().items()]
        for name, entry in self._registry.entries.items():
            if name not in self._registry.loaders and entry.attributes:
                heap = entry.attributes.heap
                found = {**{place: heap.get(place) for place in heap.first}, **entry.owners()}
                roots += [(path(name) + place, value) for place, value in found.items()]
        sorter = self._script.variables.sorter
        for node in objects.walk(roots, self._attributes, max_depth=_DEPTH):
            is_lost = node.parent and iterators.is_lost(node.value) and not self._registry.holds(node.value)
            if is_lost and sorter.sort(node.value) in (Sort.LAUNCH, Sort.UNKNOWN):
                yield node

    def _starts_over(self, node: objects.Node[str], scopes: Sequence[Scope], *, is_new: bool) -> bool:
        """One that the top of each epoch makes anew starts over in an unbroken run too."""
        assert node.parent is not None
        name, is_users = node.path.rpartition(".")[2], self._script.variables.sorter.is_users
        functions = [one for cls in type(node.parent.value).__mro__ for one in classes.functions_in(vars(cls))]
        methods = {one.__name__: flow_of(one.__code__) for one in functions if is_users(one)}
        if "load_state_dict" in methods:
            return False  # its owner moves it on
        at_top = (one for scope in scopes for loop in scope.loops[:1] for one in scope.since(loop.span.start))
        is_set_again = any(name in one.sets or not methods.keys().isdisjoint(one.mentions) for one in at_top)
        if is_new and (is_set_again or any("epoch" in method for method in methods)):
            return False
        flows = [*methods.values(), *(scope.flow for scope in scopes)]
        return any({"next", name} <= statement.mentions for flow in flows for statement in flow.statements)
