"""Saves what training has changed in an object beyond its `state_dict()`: plain attributes, flags and loose tensors.

The attributes are signed when the `Run` is made, and again at each save. Those that differ are stored under their
path, such as `.blocks[2].temperature`. Those that never change are options, which a user may edit between launches.
"""

from __future__ import annotations

import argparse
import enum
import re
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Callable, NamedTuple, cast

from dist_repro import objects
from dist_repro.checkpoint.encoding import Encoder, copy_of
from dist_repro.errors import ReproError
from dist_repro.process import secrets
from dist_repro.rng import global_generators
from dist_repro.state import aliases, signatures
from dist_repro.state.inspection import INSPECTORS, Slot

#: The most objects that are followed from one entry, and the most items of one container.
_MAX_OBJECTS = 50_000
_MAX_ITEMS = 4096
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, enum.Enum)
#: Attributes that tell whether their owner has a good credential, such as `signed_in` and `expires_at`.
_ABOUT_A_SECRET = re.compile(r"sign|logg?(ed)?_?in|auth|connect|session|token|credential|expir|refresh|ready|initiali")


class Boundary(NamedTuple):
    """By id, what is saved elsewhere."""

    entries: set[int]
    #: Modules whose weights an entry saves. Their other attributes are still followed.
    covered: set[int]


def plain_slots(owner: object, without: Collection[str] = ()) -> Iterator[tuple[str, Slot]]:
    for name, value in objects.followed_attributes(owner).items():
        if name not in without:
            yield f".{name}", Slot(owner, name, value)


class _Walk:
    """Every attribute that some roots reach, nearest first."""

    def __init__(self, roots: Mapping[str, object], boundary: Boundary | None, *, generators: bool) -> None:
        self._elsewhere, self._covered = boundary or Boundary(set(), set())
        self._generators = generators
        self._inspectors = INSPECTORS.active()
        self._home = {objects.package_of(type(root).__module__) for root in roots.values()}
        self._followed: dict[type, bool] = {}
        self.slots: dict[str, Slot] = {}
        #: For each slot, the path of the slot through which its owner was reached.
        self.parents: dict[str, str] = {}
        #: By path, the objects that were followed, and those that save themselves.
        self.objects: dict[str, object] = {}
        self.nested: dict[str, Any] = {}
        #: By id, for each object that has been found, the path of the first slot that holds it.
        self._found_in = {id(root): "" for root in roots.values()}
        for node in objects.walk(roots.items(), self._enter):
            if node.is_first and self._is_nested(node):
                self.nested[node.path] = node.value
            elif not node.is_first and not node.depth:  # a root that is given twice has its slots under both paths
                self._enter(node)

    def _is_nested(self, node: objects.Node[str]) -> bool:
        return node.depth > 0 and any(inspector.saves_itself(node.value) for inspector in self._inspectors)

    def _enter(self, node: objects.Node[str]) -> list[tuple[str, object]]:
        """Record an object's slots, and return the objects in them."""
        if len(self._found_in) >= _MAX_OBJECTS or node.path in self.nested or not self.is_followed(node.value):
            return []
        self.objects[node.path] = node.value
        children, parent = [], self._found_in[id(node.value)]
        for step, slot in self._slots_of(node.value):
            if id(slot.value) in self._elsewhere or (not self._generators and global_generators.kind_of(slot.value)):
                continue
            path = node.path + step
            self.slots[path], self.parents[path] = slot, parent
            for place, child in self._objects_in(slot.value, step):
                if id(child) not in self._elsewhere:
                    self._found_in.setdefault(id(child), path)
                    children.append((place, child))
        return children

    def _slots_of(self, owner: object) -> Iterable[tuple[str, Slot]]:
        for inspector in self._inspectors:
            if (slots := inspector.slots(owner)) is not None:
                return slots if id(owner) in self._covered else [*slots, *inspector.weights(owner)]
        return plain_slots(owner)

    def _objects_in(self, value: object, path: str, depth: int = 0) -> Iterator[tuple[str, object]]:
        if isinstance(value, (dict, list, tuple)):
            # A long container, or one that begins with numbers or text, holds data.
            if depth < 3 and len(value) <= _MAX_ITEMS:
                plain = 0
                for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
                    found = (
                        list(self._objects_in(item, f"{path}[{key!r}]", depth + 1)) if type(key) in (int, str) else []
                    )
                    plain += not found
                    yield from found
                    if plain > 16:
                        return
        elif self.is_followed(value):
            yield path, value

    def is_followed(self, value: object) -> bool:
        """Whether to look into an object's attributes.

        We do for the user's own objects, and for a library's parts and transforms. We do not for a logger or an open
        file.
        """
        cls = type(value)
        if cls not in self._followed:
            package = objects.package_of(cls.__module__)
            if cls in signatures.SCALARS or isinstance(value, (*_CODE, *signatures.CONTAINERS)):
                self._followed[cls] = False
            elif objects.is_standard(package):
                self._followed[cls] = cls in (types.SimpleNamespace, argparse.Namespace)
            elif any(inspector.is_part(value) for inspector in self._inspectors) or callable(value):
                self._followed[cls] = True
            else:
                self._followed[cls] = not objects.is_library(package, self._home)
        return self._followed[cls]


class Changes(NamedTuple):
    #: By path, each value, and whether it is the object that was there at first, which a resume must write into.
    values: dict[str, tuple[object, bool]]
    #: The paths of those that have changed but are not saved.
    suspects: list[str]
    #: Those of the suspects that held code at first, and hold other code now.
    replaced: tuple[str, ...] = ()


class _First(NamedTuple):
    signature: object
    identity: int
    is_generator: bool
    cls: type
    is_code: bool


class Snapshot:
    """Copies of all attributes that can be stored, so that changes yet to come can be undone."""

    def __init__(self, walk_again: Callable[[], _Walk]) -> None:
        walk = walk_again()
        self._walk_again, self._slots, self._objects = walk_again, walk.slots, walk.objects
        signer, room = signatures.Signer(walk.is_followed), signatures.MAX_TOTAL
        self._signatures = {path: signer.sign(slot.value) for path, slot in walk.slots.items()}
        self._copies: dict[str, object] = {}
        for path, slot in walk.slots.items():
            if kind := global_generators.kind_of(slot.value):
                self._copies[path] = kind.pack(kind.get(slot.value))
            elif (size := _size(slot.value, None)) is not None and size <= room:
                self._copies[path], room = copy_of(slot.value), room - size

    def undo_changes(self) -> list[str]:
        """Put the attributes back as they were, and return the paths of those that had changed."""
        walk = self._walk_again()
        signer = signatures.Signer(walk.is_followed)
        changed = [path for path, slot in walk.slots.items() if signer.sign(slot.value) != self._signatures.get(path)]
        owners = {id(owner) for owner in self._objects.values()}
        for path in changed:
            now, then = walk.slots[path], self._slots.get(path)
            if then is None:
                if id(now.owner) in owners and not now.managed:
                    object.__delattr__(now.owner, now.name)
                continue
            _assign(then, then.value)
            if path in self._copies:
                _write(then, self._copies[path], in_place=True)
        return changed


class Attributes:
    """Follows the attributes that some objects reach, and finds those that have changed since it was made."""

    def __init__(self, roots: Mapping[str, object], boundary: Boundary, *, generators: bool = True) -> None:
        """`generators` is false for a loader, which seeds its generators for each batch and so saves none."""
        self._roots, self._boundary, self._generators = roots, boundary, generators
        walk = self._walk()
        #: By path, the optimizers and the like that were found.
        self.nested = walk.nested
        self.generators = _generators_in(walk)
        signer = signatures.Signer(walk.is_followed)
        self._first = {
            path: _First(
                signer.sign(slot.value),
                id(slot.value),
                global_generators.kind_of(slot.value) is not None,
                type(slot.value),
                _is_code(slot.value),
            )
            for path, slot in walk.slots.items()
        }

    def _walk(self) -> _Walk:
        return _Walk(self._roots, self._boundary, generators=self._generators)

    def changes(self, hashed: Encoder | None = None) -> Changes:
        """The attributes that have changed. Tensors that `hashed` has seen are not hashed again."""
        walk = self._walk()
        self.generators = _generators_in(walk)
        signer, room = signatures.Signer(walk.is_followed), signatures.MAX_TOTAL
        values: dict[str, tuple[object, bool]] = {}
        suspects: list[str] = []
        #: Slots whose objects a resume will not have, and owners that have changed or replaced something unsaved.
        lost: set[str] = set()
        incomplete: dict[int, bool] = {}
        for path, slot in walk.slots.items():
            first = self._first.get(path)
            if walk.parents[path] in lost:
                lost.add(path)
            elif first is None or signer.sign(slot.value) != first.signature:
                same = first is not None and first.identity == id(slot.value)
                value = _storable(slot.value, first)
                if (size := _size(value, hashed)) is not None and size <= room:
                    values[path], room = (value, same), room - size
                else:
                    suspects.append(path)
                    incomplete[id(slot.owner)] = incomplete.get(id(slot.owner), False) or not same
                    if not same:
                        lost.add(path)
        for path in list(values):
            slot = walk.slots[path]
            if id(slot.owner) in incomplete and _may_describe_a_cache(slot, replaced=incomplete[id(slot.owner)]):
                del values[path]
                suspects.append(path)
        was_code = (path for path in suspects if path in self._first and self._first[path].is_code)
        replaced = tuple(path for path in was_code if _is_code(walk.slots[path].value))
        deleted = (path for path in self._first if path not in walk.slots)
        suspects += [path for path in deleted if path.rpartition(".")[0] in walk.objects]
        return Changes(values, suspects, replaced)

    def originals(self, paths: Collection[str]) -> dict[str, object]:
        """By path, the values at those of the paths that are still as they were at first."""
        walk = self._walk()
        signer = signatures.Signer(walk.is_followed)
        values = {path: slot.value for path, slot in walk.slots.items() if path in paths and path in self._first}
        return {path: value for path, value in values.items() if signer.sign(value) == self._first[path].signature}

    def put_back(self, values: Mapping[str, tuple[object, bool]]) -> None:
        """As `restore`, and give each plain attribute that is not among the values its first value again."""
        self.restore(values)
        for path, slot in self._walk().slots.items():
            first = self._first.get(path)
            if first and first.cls in (bool, int, float) and path not in values and slot.name != "training":
                value = first.cls(cast("tuple[type, str]", first.signature)[1])
                if repr(value) != repr(slot.value) and type(slot.value) in signatures.SCALARS:
                    _assign(slot, value)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._walk)

    def restore(self, values: Mapping[str, tuple[object, bool]]) -> list[str]:
        """Write saved values back, and return the paths that lead nowhere now."""
        walk, missing = self._walk(), []
        for path, (value, in_place) in _with_own_secrets(values, walk).items():
            above, _, name = path.rpartition(".")
            if slot := walk.slots.get(path):
                _write(slot, value, in_place=in_place)
            elif above in walk.objects:
                _write(Slot(walk.objects[above], name, None), value, in_place=False)
            else:
                missing.append(path)
            if path in self._first and not in_place:
                self._first[path] = self._first[path]._replace(identity=0)
        return missing


def _generators_in(walk: _Walk) -> list[object]:
    types = tuple(kind.type for kind in global_generators.all_kinds())
    return [slot.value for slot in walk.slots.values() if isinstance(slot.value, types)]


def _with_own_secrets(values: Mapping[str, tuple[object, bool]], walk: _Walk) -> dict[str, tuple[object, bool]]:
    """Credentials belong to the launch. An object that has none yet is left to get them as it did the first time."""
    withheld = [path for path, (value, _) in values.items() if secrets.holds_withheld(value)]
    owners = {path.rpartition(".")[0] for path in withheld}
    kept = {}
    for path, (value, in_place) in values.items():
        owner, _, name = path.rpartition(".")
        present = walk.slots[path].value if path in walk.slots else None
        if path in withheld:
            if isinstance(value, signatures.CONTAINERS) and present:
                kept[path] = secrets.filled_in(value, present), in_place
        elif not (owner in owners and _ABOUT_A_SECRET.search(name) and (value is True or "expir" in name)):
            kept[path] = value, in_place
    return kept


def _is_code(value: Any) -> bool:
    """Whether it is a function, a layer or the like, or a list of such, as a pipeline of transforms is."""
    return bool(value) and all(map(callable, value)) if type(value) in (list, tuple) else callable(value)


def _storable(value: object, first: _First | None) -> object:
    """A value as it is stored: a generator that was there from the start as its state, an enum's member as its name."""
    if isinstance(value, enum.Enum) and first and first.cls is type(value):
        return value.name
    kind = global_generators.kind_of(value) if first and first.is_generator else None
    return kind.pack(kind.get(value)) if kind else value


def _size(value: object, hashed: Encoder | None) -> int | None:
    """A value's bytes in arrays. None if it is too large, or if a checkpoint cannot hold it."""
    size, trial = signatures.measure(value), Encoder(hashed)
    try:
        if size is not None:
            trial.encode(value, "")
    except ReproError:
        return None
    return None if trial.sharded else size


def _may_describe_a_cache(slot: Slot, *, replaced: bool) -> bool:
    """Whether a value may describe another attribute of its owner, which could not be saved.

    Restoring `opened = True` without the file, or a cache's length without the cache, would break the object.
    """
    if slot.managed or type(slot.value) is float or signatures.is_array(slot.value):
        return False
    return replaced or slot.value is True


def _write(slot: Slot, value: object, *, in_place: bool) -> None:
    if kind := global_generators.kind_of(slot.value):
        kind.set(slot.value, kind.unpack(value))
        return
    if isinstance(slot.value, enum.Enum) and type(value) is str:
        value = type(slot.value).__members__.get(value, value)
    elif in_place and type(value) not in signatures.SCALARS and not isinstance(value, (tuple, frozenset)):
        value = aliases.written_into(slot.value, value)
    if value is not slot.value or value is None:
        _assign(slot, value)


def _assign(slot: Slot, value: object) -> None:
    (setattr if slot.managed else object.__setattr__)(slot.owner, slot.name, value)


def signature_of(roots: Mapping[str, object], *, quick: bool = False) -> dict[str, object]:
    """A value that stays equal for as long as nothing that the roots reach changes, generators aside."""
    walk = _Walk(roots, None, generators=False)
    signer = signatures.Signer(walk.is_followed, quick=quick)
    return {path: signer.sign(slot.value) for path, slot in walk.slots.items()}


def snapshot_of(roots: Mapping[str, object]) -> Snapshot:
    return Snapshot(lambda: _Walk(roots, None, generators=False))
