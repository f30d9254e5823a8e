"""What keeps an object alive, as the garbage collector sees it. A search can take a second, so it is made seldom."""

from __future__ import annotations

import gc
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import FrameType, FunctionType, MappingProxyType
from typing import NamedTuple, TypeVar

from dist_repro import objects
from dist_repro.process import frame_variables, frames
from dist_repro.process.bytecode import Kind, Statement
from dist_repro.process.flow import Flow, flow_of

T = TypeVar("T")

#: Through so many calls an assignment is followed.
_DEPTH = 3
#: Under names that begin so, an object of TensorFlow or Keras 2 lists its attributes a second time.
_LISTINGS = ("_self_", "_obj_reference_counts")


def out_of_reach(
    targets: Iterable[T],
    roots: Iterable[object],
    *,
    avoid: Collection[object] = (),
    instead: Mapping[int, Iterable[object]] = MappingProxyType({}),
) -> list[T]:
    """The targets to which no chain of references leads, other than through frames or what is avoided.

    `instead` says, by an object's id, what to take for all that it refers to.
    """
    missing, seen, found = {id(one): one for one in targets}, set(map(id, avoid)), list(roots)
    while found and missing:
        new = {id(one): one for one in found if gc.is_tracked(one) and id(one) not in seen}
        seen.update(new)
        missing = {key: one for key, one in missing.items() if key not in new}
        found = gc.get_referents(
            *(one for key, one in new.items() if type(one) is not FrameType and key not in instead)
        )
        found += [one for key in instead.keys() & new.keys() for one in instead[key]]
    return list(missing.values())


class _Place(NamedTuple):
    """A variable or an attribute."""

    #: The id of the object, or of the dict of variables.
    owner: int
    name: str


class _Assignments:
    """Finds what a stretch of code is sure to have assigned, without a look at the value that was there."""

    def __init__(self) -> None:
        #: By id, the owners of all places.
        self.owners: dict[int, object] = {}

    def _place(self, owner: object, name: str) -> _Place:
        self.owners[id(owner)] = owner
        return _Place(id(owner), name)

    def between(
        self,
        flow: Flow,
        start: int,
        ends: Collection[Statement],
        scopes: Sequence[Mapping[str, object]],
        depth: int = 0,
    ) -> Iterator[_Place]:
        """`scopes` are the function's own variables and its module's."""
        writers: dict[_Place, list[Statement]] = {}
        for statement in flow.reachable([start]):
            for place in self._of(flow, statement, scopes, depth):
                writers.setdefault(place, []).append(statement)
        for place, writes in writers.items():
            before = flow.reachable([start], until=[one.start for one in writes])
            readers = (one for one in [*before, *writes] if place.name in one.mentions)
            looks = any(write in flow.reachable([one.start]) for one in readers for write in writes)
            if not looks and set(ends).isdisjoint(before):
                yield place

    def _of(
        self, flow: Flow, statement: Statement, scopes: Sequence[Mapping[str, object]], depth: int
    ) -> Iterator[_Place]:
        for name in statement.stores:
            yield self._place(scopes[0 if name in flow.variables else 1], name)
        if len(statement.sets) == 1 and statement.chains:
            yield self._place(_value_of(statement.chains[-1], scopes), statement.sets[0])
        if statement.kind is Kind.CALL and statement.chains and depth < _DEPTH:
            chain = statement.chains[0]
            if type(function := _value_of(chain, scopes)) is FunctionType:
                function = inspect.unwrap(function)
                called, owner = flow_of(function.__code__), _value_of(chain[:-1], scopes)
                own = dict.fromkeys(called.code.co_varnames[:1], owner)
                returns = [one for one in called.statements if one.returns]
                yield from self.between(called, 0, returns, [own, function.__globals__], depth + 1)


def _value_of(chain: Sequence[str], scopes: Sequence[Mapping[str, object]]) -> object:
    """What a name and its attributes stand for. No property is run."""
    value = next((scope[name] for name in chain[:1] for scope in scopes if name in scope), None)
    for name in chain[1:]:
        value = inspect.getattr_static(value, name, None)
    return value


def is_new_since(target: object, site: frames.Site, others: Iterable[object]) -> bool:
    """Whether all that holds the target has been assigned since a running function was at this site.

    It looks from that function and its callers, from the modules, and from `others`.
    """
    (code, offset), assignments = site, _Assignments()
    roots: list[object] = [sys.modules, *others]
    assigned: set[_Place] | None = None
    for frame, now in frames.running():
        if objects.is_machinery(frame.f_globals) or (assigned is None and frame.f_code is not code):
            continue
        values = frame_variables.read(frame) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else frame.f_globals
        if assigned is None:
            flow = flow_of(code)
            assigned = set(assignments.between(flow, flow.at(offset).start, [flow.at(now)], [values, frame.f_globals]))
        roots.append(values)
    instead = {}
    for key in {place.owner for place in assigned or ()}:
        owner = assignments.owners[key]
        held = owner if type(owner) is dict else getattr(owner, "__dict__", None)
        if type(held) is dict:
            kept = (name for name in held if _Place(key, name) not in (assigned or ()))
            instead[key] = [type(owner), *(held[name] for name in kept if not str(name).startswith(_LISTINGS))]
    return assigned is not None and bool(out_of_reach([target], roots, instead=instead))
