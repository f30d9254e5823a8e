"""Notices a resumed script that depends on the order of a set which the resume has rebuilt.

That order follows from all that was ever added and removed, and for texts from the process, so it cannot be restored.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dist_repro import objects
from dist_repro.checkpoint import classes
from dist_repro.checkpoint.unpacking import rebuilt_sets
from dist_repro.process.flow import Flow, flow_of
from dist_repro.run.scopes import Scope
from dist_repro.state.registry import Registry

_IN_ORDER = frozenset({"enumerate", "fromiter", "iter", "list", "tuple", "zip"})


def _has_lost_its_order(value: Any) -> bool:
    """Small integers lie in a set by their values, however they came there."""
    if rebuilt_sets.get(id(value)) is not value or value is None or len(value) < 2:
        return False
    return not all(type(item) is int and 0 <= item < max(8, len(value)) for item in value)


def _iterated(flow: Flow, values: Mapping[str, object]) -> Iterator[str]:
    sources = [flow.at(loop.span.start - 1) for loop in flow.loops if loop.targets]
    for statement in (one for one in flow.statements if "sorted" not in one.mentions):
        for before, chain in zip([("",), *statement.chains], statement.chains):
            value, rest = objects.follow(chain, values)
            is_looped_over = statement in sources and len(statement.chains) == 1
            if rest == ("pop",) or (not rest and (is_looped_over or before[-1] in _IN_ORDER)):
                items = value.items() if type(value) is dict and not rest else ()
                held = [item for key, item in items if type(key) is str and key in flow.code.co_consts]
                if any(map(_has_lost_its_order, [value, *held])):
                    yield ".".join(chain[: len(chain) - len(rest)])


def problems(registry: Registry, scopes: Sequence[Scope]) -> Iterator[str]:
    if not any(map(_has_lost_its_order, list(rebuilt_sets.values()))):
        return
    heaps = [entry.attributes.heap for entry in registry.all_entries().values() if entry.attributes]
    owners = [heap.get(name) for heap in heaps for name in heap.first]
    owners += [scope.visible().get(name) for scope in scopes for name in scope.flow.names]
    places = [(scope.flow, scope.visible()) for scope in scopes]
    for owner in owners:
        if any(map(_has_lost_its_order, objects.attributes_of(owner).values())):
            methods = (method for base in type(owner).__mro__[:-1] for method in classes.functions_in(vars(base)))
            places += [(flow_of(method.__code__), {"self": owner}) for method in methods]
    for flow, values in places:
        for name in _iterated(flow, values):
            yield (
                f"{flow.code.co_name}() goes through the set `{name}`, whose order no checkpoint can hold. Write "
                f"sorted({name}) there, or keep its items in a dict or a list."
            )
