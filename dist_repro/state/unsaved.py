"""Decides what follows from a changed attribute that a checkpoint cannot hold.

A file or a connection belongs to the launch, and code is the script's to make again. A flag that stands for either must
not come back without it. Anything else stops the run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.checkpoint.packing import Why
from dist_repro.process.flow import flow_of
from dist_repro.state.heap import Heap
from dist_repro.state.inspection import INSPECTORS, Hooks
from dist_repro.state.sorts import Sort

#: These are the framework's own flags, and stand for nothing else.
_SWITCHES = ("training", "requires_grad", "trainable")


class Change(NamedTuple):
    path: str
    #: The name of the object that has changed, and its attribute. With None, what it holds has changed.
    owner: str
    field: str | None
    #: `...` for an attribute that has been deleted.
    value: Any


class Unsaved(NamedTuple):
    change: Change
    why: Why
    #: The name of the function, or of the class, that is the cause.
    cause: str
    #: A signature of the whole value.
    state: object


class Verdict(NamedTuple):
    #: The paths of the flags and numbers that stand for something unsaved.
    markers: list[str]
    #: By path, what the script must have there when its first step has ended: the name of some code, or a flag's value
    #: and the path of what the flag seemed to stand for.
    expected: dict[str, list[str]]
    refusal: str | None


@objects.remembered
def _set_together(cls: type, field: str) -> frozenset[str]:
    """The attributes that are set, and not just counted on, by a method that sets this one."""
    found = set()
    for method in (method for base in cls.__mro__[:-1] for method in classes.functions_in(vars(base))):
        if method.__name__ != "__init__" and field in method.__code__.co_names:
            statements = flow_of(method.__code__).statements
            if any(field in one.sets for one in statements):
                found |= {name for one in statements if not one.is_augmented for name in set(one.sets) - one.mentions}
    return frozenset(found)


class History:
    """Remembers at which look each value first appeared. A flag appears together with what it stands for."""

    def __init__(self, heap: Heap) -> None:
        self._heap, self._looks = heap, 0
        self._plain: dict[str, tuple[object, int]] = {}
        #: By path: the look at which something unsaved first stood there, this object's id and look, and its signature.
        self._unsaved: dict[str, tuple[int, int, int, object]] = {}

    def restored(self, values: Mapping[str, tuple[object, bool]]) -> None:
        self._plain = {path: (self._heap.token(value), 0) for path, (value, _) in values.items()}

    def judge(self, plain: Sequence[Change], unsaved: Sequence[Unsaved]) -> Verdict:
        self._looks += 1
        before, self._plain = self._plain, {}
        for one in plain:
            token, look = before.get(one.path, (None, 0))
            self._plain[one.path] = (now := self._heap.token(one.value)), look if token == now else self._looks
        earlier, self._unsaved = self._unsaved, {}
        markers: dict[str, None] = {}
        expected, refusal = {}, None
        for change, why, cause, state in unsaved:
            first, identity, look, then = earlier.get(change.path, (self._looks, 0, 0, state))
            is_same = identity == id(change.value)
            self._unsaved[change.path] = first, id(change.value), look if is_same else self._looks, state
            if why is Why.DATA or (is_same and then != state and self._holds_data(change.value)):
                refusal = refusal or f"{change.path} holds a {cause}"
            is_librarys = why is Why.CODE and type(change.value) is Hooks and not classes.is_users(_code(change.value))
            found = [one for one in plain if self._stands_for(one, change, why, is_librarys=is_librarys)]
            markers.update(dict.fromkeys(one.path for one in found))
            flags = [one for one in found if type(one.value) is bool]
            expected.update({one.path: [repr(one.value), change.path] for one in flags})
            # A library that sets a flag beside its hooks adds them again when they are needed.
            if why is Why.CODE and not (is_librarys and flags):
                expected.update(self._code_expected(change, cause, is_librarys=is_librarys))
        return Verdict(list(markers), expected, refusal)

    def _code_expected(self, change: Change, cause: str, *, is_librarys: bool) -> dict[str, list[str]]:
        heap = self._heap
        if type(change.value) is not Hooks:
            is_in_cache = change.field is None and isinstance(heap.get(change.owner), dict)
            return {} if is_in_cache and heap.get(change.path) is None else {change.path: [cause]}
        names = [classes.code_name(hook)[1] for hook in change.value]
        if is_librarys:  # TRL, for one, adds the same harmless hook again and again
            first: Any = heap.first[change.owner].fields.get(change.field or "", (Hooks, ()))
            had = {classes.code_name(heap.get(name))[1] for name in first[1]}
            names = sorted(set(names) - had)
        return {change.path: [", ".join(names)]} if names else {}

    def _holds_data(self, value: object) -> bool:
        """Whether it is more than a resource or some code, so that its changes would be lost."""
        if type(value) is Hooks or any(inspector.is_module(value) for inspector in INSPECTORS.active()):
            return False
        return self._heap.sorter.sort(value) in (Sort.OBJECT, Sort.STATEFUL, Sort.ITERATOR) or (
            getattr(value, "default_factory", None) is not None
        )

    def _stands_for(self, one: Change, unsaved: Change, why: Why, *, is_librarys: bool) -> bool:
        first, _, look, _ = self._unsaved[unsaved.path]
        is_below = unsaved.path.startswith((f"{one.owner}.", f"{one.owner}["))
        if not is_below or self._plain[one.path][1] not in (first, look) or one.path.endswith(_SWITCHES):
            return False
        if type(one.value) is bool and (why is Why.CODE or one.owner == unsaved.owner):
            return not is_librarys or str(one.field).startswith("_")
        field = unsaved.field or unsaved.owner.rpartition(".")[2]
        return one.field in _set_together(type(self._heap.get(one.owner)), field)


def _code(hooks: Hooks) -> object:
    return hooks[-1] if isinstance(hooks[-1], classes.CODE) else type(hooks[-1])
