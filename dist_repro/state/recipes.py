"""Names what a script builds and no checkpoint holds: a dataset, a loader outside `state`, or the like.

If training puts another in its place, a checkpoint has that name, and the resumed script must have built one alike.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from dist_repro import objects
from dist_repro.checkpoint import classes, leaves
from dist_repro.data import contents
from dist_repro.data.reader import ResumableLoader
from dist_repro.process.bytecode import Kind, Statement
from dist_repro.process.flow import flow_of
from dist_repro.state import signatures
from dist_repro.state.inspection import INSPECTORS, Hooks
from dist_repro.trace import fingerprints

#: How deep a dataset's options are looked for, and the most items that a list of them has.
_DEPTH, _ITEMS = 5, 16
#: An array of up to so many bytes, as of labels or indices, counts with all its values.
_BYTES = 16 << 20
_FETCHING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__")
#: The attribute in which a loader of ours has the epoch of its next pass.
EPOCH = "_idle_epoch"
_OF_LOADERS = ("dataset", "sampler", "batch_sampler", "collate_fn", "generator", EPOCH)
_ACTING = (Kind.CALL, Kind.WRITE)

#: By id. A name is that of the object as it was first seen, so only another object has another.
_names: dict[int, list[str]] = {}


def name_of(value: object) -> list[str] | None:
    """A module, and its class's name with a digest. None for any other kind of value."""
    if type(value) is Hooks:
        return ["", ", ".join(classes.code_name(hook)[1] for hook in value)]
    if id(value) not in _names:
        if (recipe := _recipe(value)) is None:
            return None
        module, name = classes.code_name(type(value))
        _names[id(value)] = [module, f"another {name.lstrip('_')}[{fingerprints.of(recipe).result()}]"]
        weakref.finalize(value, _names.pop, id(value))
    return _names[id(value)]


def _recipe(value: object) -> object:
    for inspector in INSPECTORS.active():
        if (recipe := inspector.recipe(value)) is not None:
            return recipe
    return () if issubclass(type(value), (ResumableLoader, contextlib.nullcontext)) else None


def parts_of_loader(value: object) -> dict[str, object]:
    """What training may change in a loader that is not in `state`. Any other value has none."""
    stock = getattr(sys.modules.get("torch.utils.data"), "DataLoader", ResumableLoader)
    if not issubclass(type(value), (ResumableLoader, stock)):
        return {}
    return {name: getattr(value, name) for name in _OF_LOADERS if hasattr(value, name)}


def added_to_loader(loader: object) -> dict[str, object]:
    """The attributes that the script, or a subclass of its own, has put on one of torch's loaders."""
    if not issubclass(type(loader), getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
        return {}
    found, (of_users, of_libraries) = objects.followed_attributes(loader), _stored_names(type(loader))
    return {name: found[name] for name in found if name not in of_libraries and (name[0] != "_" or name in of_users)}


@objects.remembered
def _stored_names(cls: type) -> tuple[frozenset[str], frozenset[str]]:
    users = set(filter(classes.is_users, cls.__mro__))
    return classes.stored_by(users), classes.stored_by({*cls.__mro__} - users)


@objects.remembered
def written_by_fetching(cls: type) -> frozenset[str]:
    """The attributes that a dataset's own code may change as it gives samples, such as a cache."""
    methods = [method for base in cls.__mro__[:-1] for method in classes.functions_in(vars(base))]

    def statements(name: str) -> list[Statement]:
        return [one for method in methods if method.__name__ == name for one in flow_of(method.__code__).statements]

    def called(node: objects.Node[str]) -> list[tuple[str, object]]:
        return [("", name) for one in statements(node.value) for name in one.mentions]

    names = {node.value for node in objects.walk([("", name) for name in _FETCHING], called)} - {"__init__"}
    found = [one for name in names for one in statements(name)]
    # An attribute may be changed by a statement that has no result, or by a method of its own.
    chains = (chain for one in found for chain in one.chains if len(chain) > (1 if one.kind in _ACTING else 2))
    return frozenset([*(chain[1] for chain in chains), *(name for one in found for name in one.sets)])


def of_dataset(dataset: object) -> object:
    """Some of its rows, its labels and indices, and the numbers that configure it and its transforms."""
    nodes = objects.walk([("", dataset)], _options, max_depth=_DEPTH)
    return contents.fingerprint(dataset), [(node.path, node.value) for node in nodes if _is_numbers(node.value)]


def _is_numbers(value: Any) -> bool:
    if leaves.is_array(value):
        return signatures.array_bytes(value) <= _BYTES and value.dtype != object
    return type(value) in (int, float) or (type(value) is list and {int, float}.issuperset(map(type, value)))


def _options(node: objects.Node[str]) -> Iterator[tuple[str, object]]:
    value, cls = node.value, type(node.value)
    if cls in (list, tuple) and len(value) <= _ITEMS:
        yield from ((f"[{index}]", one) for index, one in enumerate(value))
    elif classes.can_build(cls) and not isinstance(value, classes.CODE):
        found, caches = objects.followed_attributes(value), written_by_fetching(cls)
        yield from ((f" {cls.__name__}.{name}", found[name]) for name in found if name not in caches)
