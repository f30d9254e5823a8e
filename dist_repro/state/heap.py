"""Gives a name to each object that some roots reach, and tells later how each differs from what it was then.

A name is the path by which the object was found first, such as `.blocks[2].memory`. A script that builds the same
objects gets the same names. So a checkpoint can say which of them a change is for, and which a new value refers to.
"""

from __future__ import annotations

import functools
import itertools
import types
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Callable, NamedTuple

import numpy as np
import xxhash

from dist_repro import objects
from dist_repro.checkpoint import classes, leaves
from dist_repro.checkpoint.packing import items_of
from dist_repro.process.flow import flow_of
from dist_repro.rng import global_generators
from dist_repro.state import iterators, loader_draws, memoized, open_files, recipes, signatures
from dist_repro.state.inspection import INSPECTORS, Hooks
from dist_repro.state.signatures import SCALARS, Effort
from dist_repro.state.sorts import Sort, Sorter, parts_of

#: What is in a container gets names of its own only up to so many items. A longer one is judged and saved as a whole.
_ITEMS, _FEW_ITEMS = 4096, 16
#: The second bound holds once there are so many names.
_NAMES = 50_000
_NESTING = 32
#: A longer name is cut to its hash, since a chain of objects would need memory by the square of its length.
_LENGTH = 400
#: Datasets are large and seldom change.
OF_DATA = Effort(16 << 20)
#: After an object's name, it stands for what the object holds, as opposed to the attribute that holds the object.
CONTENTS = "[:]"
_OF_OPTIMIZER = ".<state>"


class Boundary(NamedTuple):
    """What is saved elsewhere, or not at all."""

    #: The ids of the objects not to look into.
    entries: set[int]
    #: The ids of the modules whose weights an entry saves. Their other attributes are still followed.
    covered: set[int]
    #: Those objects and weights, by names that are the same in every launch.
    names: Mapping[str, object] = {}
    #: The names of attributes that belong to the launch.
    exempt: Collection[str] = ()


class Reading(NamedTuple):
    """An object at one time. Other objects count by their names."""

    fields: dict[str, object]
    contents: object
    cls: type


def _is_short(container: Any, most: int) -> bool:
    level = [container]
    for _ in range(_NESTING):
        most -= sum(map(len, level))
        if most < 0 or not level:
            return most >= 0
        held = itertools.chain.from_iterable(dict.values(one) if isinstance(one, dict) else one for one in level)
        level = [item for item in held if issubclass(type(item), (dict, list, tuple, deque))]
    return False


def _places(container: Any) -> Iterator[tuple[str, object]]:
    if not isinstance(container, dict):
        yield from ((f"[{index}]", item) for index, item in enumerate(container))
        return
    for index, (key, item) in enumerate(items_of(container)):
        yield f"[{key!r}]" if type(key) in (int, str) else f"[#{index}]", item
        if type(key) not in SCALARS:
            yield f"[key #{index}]", key


def _reference(value: object) -> Callable[[], Any]:
    """A weak one if it can be had, since training may replace a large array."""
    return weakref.ref(value) if type(value).__weakrefoffset__ and not isinstance(value, type) else lambda: value


class Heap:
    def __init__(self, roots: Mapping[str, object], boundary: Boundary, effort: Effort = signatures.EXACT) -> None:
        """With less than the exact effort the roots are a loader's, which keys its generators for each batch."""
        self.boundary, self.effort, self.is_of_data = boundary, effort, effort != signatures.EXACT
        self.sorter, self._inspectors = Sorter(), INSPECTORS.active()
        packages = {objects.package_of(type(root).__module__) for root in roots.values()}
        self.sorter.home.update(package for package in packages if not objects.is_known_library(package))
        self._roots = roots  # the names hold nothing alive
        self._elsewhere = {id(value): name for name, value in reversed(list(boundary.names.items()))}
        #: By a prefix for their names, those of the other entries.
        self.others: Mapping[str, Heap] = {}
        #: By path, each object that was found there. By id, its name.
        self._objects: dict[str, Callable[[], Any]] = {}
        self._names: dict[int, str] = {}
        #: The containers that are judged as a whole.
        self.whole: set[str] = set()
        #: By name, the optimizers and the like that were found.
        self.nested: dict[str, Any] = {}
        #: By name, each object as it was, and the names of those in a container that is judged as a whole.
        self.first: dict[str, Reading] = {}
        self.inside: dict[str, list[str]] = {}
        #: By path, how each loader or the like was built.
        self.recipes: dict[str, list[str] | None] = {}
        #: The ids of the modules' weights, whose attributes count as their modules'.
        self._weights: set[int] = set()
        self._unread: deque[str] = deque()
        self._waiting: deque[tuple[str, object]] = deque()
        for path, root in roots.items():
            self._name(path, root, is_root=True)
        self.roots = [name for root in roots.values() if (name := self.name_of(root)) is not None]
        self._read_all()

    # Naming

    def _read_all(self) -> None:
        while self._waiting or self._unread:
            while self._waiting:
                name, owner = self._waiting.popleft()
                self._weights.update(id(weight) for one in self._inspectors for _, weight in one.weights(owner))
                for field, value in self.fields(owner).items():
                    self._name(f"{name}.{field}", value)
            name = self._unread.popleft()
            if (value := self.get(name)) is not None:
                self.first[name] = self.read(name, value, names_more=True)

    def _name(self, path: str, value: Any, *, is_root: bool = False, is_inside: bool = False) -> None:
        if type(value) is Hooks:
            for index, hook in enumerate(value):
                self._name(f"{path}[{index}]", hook)
        if self._as_value(value) is not None or (self._is_elsewhere(value) and not is_root):
            return
        if len(path) > _LENGTH:
            path = f"<{xxhash.xxh3_64_hexdigest(path.encode(errors='replace'))}>{path[-80:]}"
        is_new, self._objects[path] = self.name_of(value) is None, _reference(value)
        if not self.is_of_data and self.sorter.sort(value) is Sort.LAUNCH:
            self.recipes[path] = recipes.name_of(value)
        if not is_new:
            return
        self._names[id(value)] = path
        if not is_root and any(inspector.saves_itself(value) for inspector in self._inspectors):
            self.nested[path] = value
            return
        self._unread.append(path)
        self._waiting.append((path, value))
        if type(value) is np.ndarray and value.dtype.kind == "O":
            self.whole.add(path)
        elif self.sorter.sort(value) is Sort.CONTAINER:
            is_crowded = len(self._names) > _NAMES or self.effort.is_glance
            if is_inside or _is_short(value, _FEW_ITEMS if is_crowded else _ITEMS):
                for place, item in _places(value):
                    self._name(path + place, item, is_inside=True)
            else:
                self.whole.add(path)

    def _is_elsewhere(self, value: object) -> bool:
        return id(value) in self.boundary.entries or (id(value) in self._elsewhere and self._is_weight(value))

    def _is_weight(self, value: object) -> bool:
        return leaves.is_array(value) or self.sorter.sort(value) is Sort.LEAF

    def get(self, path: str) -> Any:
        """The object that was found at a path, or None."""
        if path in self._objects:
            return self._objects[path]()
        return self.optimizer_parts().get(path) if path.startswith(_OF_OPTIMIZER) else None

    def optimizer_parts(self) -> dict[str, object]:
        """By name, the parts of an optimizer that is a root. Loading may replace them."""
        found = [one for inspector in self._inspectors for one in inspector.optimizer_parts(self._roots.get(""))]
        return {
            f"{_OF_OPTIMIZER}[{self._elsewhere.get(id(owner), index)}].{key}": part
            for index, (owner, key, part) in enumerate(found)
        }

    def name_of(self, value: object) -> str | None:
        name = self._names.get(id(value))
        return name if name is not None and self._objects[name]() is value else None

    def name_anywhere(self, value: object) -> str | None:
        """Its name here, or else a name for it in `state`."""
        if id(value) not in self._all_ids:
            return None
        if (name := self._first_name(value)) is not None:
            return name
        others = ((prefix, heap.name_of(value)) for prefix, heap in self.others.items())
        return next((prefix + name for prefix, name in others if name is not None), None)

    @functools.cached_property
    def _all_ids(self) -> set[int]:
        return {*self._elsewhere, *self._names}.union(*(heap.ids() for heap in self.others.values()))

    def ids(self) -> Collection[int]:
        return self._names

    def arrays(self) -> Iterator[object]:
        """Those that have names here, and the first weights that the models still have."""
        for value in map(self.get, () if self.is_of_data else self.first):  # a dataset's may be a cache
            if id(value) in self.boundary.covered:
                weights = (weight for inspector in self._inspectors for _, weight in inspector.weights(value))
                yield from (weight for weight in weights if id(weight) in self._elsewhere)
            elif leaves.is_array(value):
                yield value

    def arrays_anywhere(self) -> Iterator[object]:
        yield from (one for one in self.boundary.names.values() if id(one) in self.boundary.entries)
        for heap in dict.fromkeys([self, *self.others.values()]):
            yield from heap.arrays()

    def get_anywhere(self, name: str) -> Any:
        if name in self._objects or name in self.boundary.names:
            return self.get(name) if name in self._objects else self.boundary.names[name]
        found = (heap.get(name.removeprefix(prefix)) for prefix, heap in self.others.items() if name.startswith(prefix))
        return next((one for one in found if one is not None), None)

    # Reading

    def fields(self, owner: Any) -> dict[str, object]:
        """An object's attributes, if it is one that training may shape."""
        sort = self.sorter.sort(owner)
        if sort is Sort.CODE:
            return self._held_by_code(owner)
        if sort is Sort.STATEFUL and global_generators.kind_of(owner):
            return {} if (seeds := leaves.seeds_of(owner)) is None or self.is_of_data else {"<seeds>": seeds}
        cls = type(owner)
        if issubclass(cls, (np.ndarray, set)) and sort in (Sort.ARRAY, Sort.VALUE):
            return objects.attributes_of(owner)
        if sort is Sort.ARRAY:
            own = {} if id(owner) in self._weights else parts_of(owner, sort, self.sorter)
            return {name: own[name] for name in own if name != "grad" or id(owner) not in self.boundary.entries}
        if sort not in (Sort.OBJECT, Sort.STATEFUL, Sort.CONTAINER, Sort.LAUNCH) or cls in (dict, list, tuple):
            return {}
        is_users = self.sorter.is_users(cls)
        is_root = any(owner is root for root in self._roots.values())
        if sort is Sort.LAUNCH and (of_loader := recipes.parts_of_loader(owner)):
            added = recipes.added_to_loader(owner)
            if is_root:  # its entry has the rest
                return {name: of_loader[name] for name in of_loader if name == "collate_fn"} | added
            return {} if self.is_of_data else loader_draws.among(of_loader) | added
        is_given = is_root and (is_users or classes.is_keras_dataset(cls))
        if not is_given and (sort is Sort.LAUNCH or classes.belongs_to_launch(cls, is_users=is_users)):
            return {}
        with_weights = id(owner) not in self.boundary.covered
        of_frameworks = (inspector.fields(owner, with_weights=with_weights) for inspector in self._inspectors)
        found = next((one for one in of_frameworks if one is not None), None)
        found = objects.followed_attributes(owner) if found is None else found
        return {name: found[name] for name in found if name not in self.boundary.exempt}

    def _held_by_code(self, code: Any) -> dict[str, object]:
        """The generators that a function holds, and what it may change. The rest of what it sees is the script's."""
        found = parts_of(code, Sort.CODE, self.sorter) if not isinstance(code, type) else {}
        if type(code) is types.BuiltinMethodType:
            found = {"__self__": code.__self__}
        is_wrapper = type(code) is functools.partial or classes.is_traced(type(code))
        if is_wrapper or (type(code) is types.MethodType and not self.is_of_data):
            return found
        flow = flow_of(code.__code__) if type(code) is types.FunctionType and found else None
        own = {name for name in flow.written if type(found.get(name)) not in SCALARS} | flow.assigned if flow else ()
        kept = (name for name, one in found.items() if name in own or global_generators.kind_of(one))
        return {name: found[name] for name in kept if name not in self.boundary.exempt}

    def _as_value(self, value: object) -> object:
        """What stands for a value that never changes, and so needs no name. None for any other."""
        cls = type(value)
        if cls in SCALARS:
            return cls, value.hex() if cls is float else value  # type: ignore[attr-defined]
        if cls is tuple and len(value) <= _FEW_ITEMS and SCALARS.issuperset(map(type, value)):  # type: ignore[arg-type, call-overload]
            return cls, repr(value)
        if cls is Hooks:
            return cls, tuple(map(self.token, value))  # type: ignore[call-overload]
        return (cls, value.tobytes()) if issubclass(cls, np.generic) else None  # type: ignore[attr-defined]

    def token(self, value: object) -> object:
        """What stands for the value of an attribute or an item. That of a new object equals no other."""
        if (found := self._as_value(value)) is not None or (found := self.name_of(value)) is not None:
            return found
        return self._elsewhere.get(id(value)) or (id(value) if id(value) in self.boundary.entries else object())

    def read(self, name: str, value: object, *, names_more: bool = False) -> Reading:
        fields = {field: self.token(item) for field, item in self.fields(value).items()}
        return Reading(fields, self.contents(name, value, names_more=names_more), type(value))

    def contents(self, name: str, value: Any, *, names_more: bool = False) -> object:
        """A signature of what an object holds besides its attributes."""
        sort = self.sorter.sort(value)
        if sort is Sort.CONTAINER and name not in self.whole:
            items = itertools.chain.from_iterable(items_of(value)) if isinstance(value, dict) else value
            return list(map(self.token, items)) if len(value) <= _ITEMS else object()
        if sort in (Sort.FILE, Sort.ITERATOR, Sort.STATEFUL) and self.is_of_data:
            return None
        if sort is Sort.ARRAY and id(value) in self.boundary.entries:  # its entry has its values and its gradient
            return None
        if sort is Sort.FILE:
            return open_files.position(value), open_files.size(value)
        if sort is Sort.ITERATOR:
            return iterators.place(value)
        if sort is Sort.MEMOIZED and not self.is_of_data:
            return signatures.sign(memoized.states(value))
        if sort in (Sort.CONTAINER, Sort.ARRAY, Sort.LEAF, Sort.VALUE) or global_generators.kind_of(value):
            namer = functools.partial(self._name_inside, name) if names_more else self._first_name
            return signatures.sign(value, self.effort, namer)
        return id(value) if sort in (Sort.CODE, Sort.UNKNOWN) else None

    def _first_name(self, value: object) -> str | None:
        name = self.name_of(value)
        return self._elsewhere.get(id(value)) if name is None else name

    def _name_inside(self, container: str, value: object) -> str | None:
        """Of what a long container holds, all that could not be built again gets a name."""
        if (name := self._first_name(value)) is None:
            sort = self.sorter.sort(value)
            is_part = sort is Sort.OBJECT and any(inspector.is_part(value) for inspector in self._inspectors)
            if is_part or sort in (Sort.CODE, Sort.FILE, Sort.ITERATOR, Sort.LAUNCH, Sort.STATEFUL, Sort.UNKNOWN):
                self._name(f"{container}[#{len(self.inside.get(container, ()))}]", value)
                name = self.name_of(value)
        if name is not None:
            self.inside.setdefault(container, []).append(name)
        return name

    def below(self, name: str, now: Reading) -> Iterator[str]:
        """The names of what an object holds."""
        yield from self.inside.get(name, ())
        for token in [*now.fields.values(), *(now.contents if type(now.contents) is list else ())]:
            if type(token) is str:
                yield token
            elif type(token) is tuple and token[0] is Hooks:
                yield from (one for one in token[1] if type(one) is str)


def signature_of(roots: Mapping[str, object], effort: Effort = OF_DATA) -> dict[str, object]:
    """By path, values that stay equal for as long as nothing that a loader's objects reach changes."""
    heap = Heap(roots, Boundary(set(), set()), effort)
    found: dict[str, object] = {}
    for name, reading in heap.first.items():
        found.update({f"{name}.{field}": token for field, token in reading.fields.items()})
        found[name + CONTENTS] = reading.contents
    return found
