"""Applies the changes that `search.py` has found to the variables of a resumed script."""

from __future__ import annotations

import copy
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint import classes, leaves, unpacking, views
from dist_repro.checkpoint.encoding import copy_of
from dist_repro.checkpoint.unpacking import Missing
from dist_repro.process import secrets
from dist_repro.state import aliases, iterators, memoized, open_files, recipes, signatures, writing_back
from dist_repro.state.changes import Change
from dist_repro.state.inspection import INSPECTORS
from dist_repro.state.known import Known
from dist_repro.state.search import Search
from dist_repro.state.sorts import Sort, cells_of, parts_of
from dist_repro.state.variables import Variables

#: Stands for a variable, an attribute or an item that the script does not have.
ABSENT: Any = object()
_NESTED = ("items", "container", "object", "code", "entry", "iterator", "file", "packed", "memoized", "recipe")
_REFILLED = (dict, list, deque, set, bytearray)


class PuttingBack:
    """One pass over the variables. The changes' values become the script's own."""

    def __init__(self, variables: Variables, steps_done: int, present: Iterable[object]) -> None:
        """`present` has the values of all variables, whether they are put back or not."""
        self._variables, self._sorter, self._steps_done = variables, variables.sorter, steps_done
        self._known = Known(variables.registry)
        #: By id, how many variables hold each object besides those that are meant to.
        self.holders = Counter(map(id, present))
        #: By path, what stood there with its change, and what has been made of that.
        self._met: dict[str, tuple[object, Change | None]] = {}
        self._made: dict[str, object] = {}
        self._found: dict[str, object] = {}
        self._unpacked: dict[str, list[object]] = {}
        #: By label, the script's variables. One that training has left alone may be the base of a view.
        self.in_reach: Mapping[str, object] = {}
        #: The attributes that are left alone in this pass.
        self.skipped: Collection[str] = ()
        #: Whether the top of the loop, which may make objects, has yet to run.
        self.is_early = False
        #: By path, the name of each `tf.function` that the script lacks. It may make one when it first needs it.
        self.unmade: dict[str, list[str]] = {}

    def value(self, where: str, present: Any, change: Change | None, *, in_place: bool = False) -> Any:
        """Return what is to stand at a path. Containers and objects are refilled where that is safe."""
        if change is None:
            return None if present is ABSENT else present
        tag, payload = change
        self._met[where] = present, change
        if tag == "alias":
            found = self._made.get(payload, present)
        elif tag == "shared":  # the script has set both up as one object, and may not have this time
            other, their_change = self._met.get(payload, (present, None))
            found = self._made.get(payload, present) if other is present else self.value(where, present, their_change)
        elif tag == "state":
            found = self._known.named(payload)
            found = present if self._known.name_of(present, self._sorter.sort(present)) == payload else found
        elif tag in ("value", "contents", "parameter", "result"):
            found = self._plain(where, present, "contents" if in_place else tag, payload)
        elif tag == "view":
            found = self._plain(where, present, "contents", payload[0]) if in_place else self._view(*payload)
        elif tag == "tensor":
            found = self._tensor(where, present, payload, in_place=in_place)
        elif tag == "packed with":
            found = self._unpacked[payload[0]][payload[1]] if payload[0] in self._unpacked else present
        elif tag == "clock":
            found = self.value(where, present, payload) if present is ABSENT else present
        elif tag == "text":
            found = leaves.named(payload[0]).build(payload[1])
        else:
            found = getattr(self, f"_{tag}")(where, present, payload) if tag in _NESTED else present
        self._made[where] = found
        return found

    def _may_refill(self, present: object) -> bool:
        """It must not be `state`'s, nor another variable's, as after `current = defaults`."""
        return self.holders[id(present)] <= 1 and not self._known.name_of(present, self._sorter.sort(present))

    def _plain(self, where: str, present: Any, tag: str, saved: Any) -> object:
        if saved is secrets.WITHHELD:
            return present
        saved = secrets.filled_in(saved, present)
        if tag == "contents" and self._sorter.sort(present) is Sort.ARRAY:
            target = signatures.detached(present)
            if aliases.written_into(target, saved) is target:
                return present
            if getattr(present, "requires_grad", False) and type(saved) is type(target):
                present.data = copy_of(saved)  # it has been resized
                return present
        if tag == "contents":
            saved = copy_of(saved)  # see `copy_for_script`
        if isinstance(present, _REFILLED) and self._may_refill(present):
            return aliases.written_into(present, saved)
        for inspector in INSPECTORS.active() if tag in ("parameter", "result") else ():
            saved = inspector.with_gradient(saved, where if tag == "result" else None)
        return saved

    def _tensor(self, where: str, present: Any, payload: dict[str, Any], *, in_place: bool) -> object:
        found = self.value(where, present, payload["own"], in_place=in_place)
        for name, place in payload["inside"].items():
            if not views.move(self._known.named(name), found, *place) and not self.is_early:
                raise Missing(f"{where} held the memory of {name}")
        if not leaves.is_array(found) or isinstance(found, np.ndarray):
            return found if payload["own"] else present  # it has no fields, or the script has yet to make it
        self._made[where] = found
        for name in payload["without"]:
            writing_back.set_field(found, name, ...)
        self._fill(where, found, Sort.ARRAY, payload["parts"])
        return found

    def _array_at(self, path: str) -> object:
        if (found := self._made[path] if path in self._made else self._known.named(path)) is not None:
            return found
        if path not in self._found:
            search = Search(self._variables)
            for label in filter(path.startswith, self.in_reach):
                search.look(label, self.in_reach[label], quick=True)
            self._found |= {path: None} | {where: value for where, _, value in search.met.values()}
        return self._found[path]

    def _view(self, saved: Any, places: dict[str, list[Any]]) -> object:
        """If this pass has not put its base back, it gets memory of its own."""
        ((name, place),) = places.items()
        base = self._array_at(name)
        with suppress(RuntimeError, TypeError, ValueError):  # the base has another size or device
            view = views.at(base, *place) if leaves.is_array(base) else saved
            if signatures.sign(view) == signatures.sign(saved):
                return view
        return saved

    def _packed(self, where: str, present: Any, payload: dict[str, Any]) -> object:
        try:
            values = unpacking.unpack(payload["tables"], lambda name: self._made.get(name, self._known.named(name)))
        except Missing as error:
            raise Missing(f"{where} held what is gone, as {error}") from None
        self._unpacked[where], saved = values, values[0]
        if secrets.holds_withheld(payload["tables"]):
            saved = secrets.filled_in(saved, present)
        leaf = leaves.leaf_of(present)
        is_refillable = isinstance(present, _REFILLED) or bool(leaf and leaf.is_captured)
        is_own = payload["in place"] or (is_refillable and self._may_refill(present))
        if is_own and (leaf is leaves.leaf_of(saved) if leaf else type(present) is type(saved)):
            if leaf and leaf.write and self._sorter.sort(present) is Sort.LEAF:
                leaf.write(present, saved)
                saved = present
            elif self._sorter.sort(present) in (Sort.ARRAY, Sort.CONTAINER):
                saved = aliases.written_into(present, saved)
        values[0] = saved
        return saved

    def _items(self, where: str, present: Any, payload: dict[str, Any]) -> object:
        form = payload["form"]
        cls: Any = type(form) if not form else self._class(where, present, form["class"])
        before = parts_of(present, Sort.CONTAINER, self._sorter) if isinstance(present, cls) else {}
        container = None
        if not issubclass(cls, tuple):
            refills = type(present) is cls and self._may_refill(present)
            self._made[where] = container = present if refills else cls.__new__(cls) if form else form
        items = {
            key: self.value(f"{where}[{key!r}]", before.get(key, ABSENT), change)
            for key, change in payload["items"].items()
        }
        for key in [key for key, item in items.items() if item is ABSENT]:
            if isinstance(container, dict):
                del items[key]
            elif self.is_early and f"{where}[{key}]" not in self.unmade:
                items[key] = None
            else:
                raise Missing(f"{where}[{key}] was something that training had made")
        if container is None:
            return classes.make_tuple(cls, items.values())
        container.clear()
        if isinstance(container, dict):
            for key, item in items.items():
                container[key] = item
        else:
            container.extend(items.values())
        return container

    def _container(self, where: str, present: Any, payload: dict[str, Any]) -> object:
        found = self.value(where, present, payload["own"])
        if self._sorter.sort(found) is not Sort.CONTAINER or not self._sorter.is_users(type(found)):
            return found if payload["own"] else present  # the script has another, or has yet to make it
        self._made[where] = found
        if type(found) is type(present):
            for name, value in objects.attributes_of(present).items():
                objects.set_attribute(found, name, value)
        for name in payload["without"]:
            writing_back.set_plain_field(found, name, ...)
        self._fill(where, found, Sort.OBJECT, payload["parts"])
        return found

    def _class(self, where: str, present: object, name: list[str]) -> Any:
        cls = type(present) if classes.code_name(type(present)) == name else classes.find_code(name)
        if not isinstance(cls, type):
            raise Missing(f"{where} was a {name[1]}")
        return cls

    def _object(self, where: str, present: Any, payload: dict[str, Any]) -> object:
        is_other = classes.code_name(type(present)) != payload["class"]
        if is_other and not payload["whole"] and (self.is_early or (present is not ABSENT and present is not None)):
            return present  # training had left it in place, and the script now has another
        cls = self._class(where, present, payload["class"])
        if type(present) is not cls or (payload["whole"] and not self._may_refill(present)):
            # No code of the class runs.
            if not (payload["whole"] and classes.can_build(cls)):
                raise Missing(f"{where} was a {cls.__name__}")
            present = classes.base_of(cls).__new__(cls)
        self._made[where] = present
        self._fill(where, present, Sort.OBJECT, payload["parts"])
        return present

    def _code(self, where: str, present: Any, payload: dict[str, Any]) -> object:
        if self._sorter.sort(present) is not Sort.CODE or classes.code_name(present) != payload["name"]:
            if not payload["whole"]:
                return present
            found, name = classes.find_code(payload["name"]), payload["name"][1]
            if found is None and name.endswith(classes.TRACED) and (present is ABSENT or present is None):
                self.unmade[where] = payload["name"]
                return present
            if self._sorter.sort(present := found) is not Sort.CODE:
                raise Missing(f"{where} was {name.partition('[')[0]}")
        self._made[where] = present
        self._fill(where, present, Sort.CODE, payload["parts"])
        return present

    def _fill(self, where: str, owner: Any, sort: Sort, changes: dict[str, Change]) -> None:
        before, cells = parts_of(owner, sort, self._sorter), cells_of(owner)
        for name, change in changes.items():
            if name in self.skipped or name in self._variables.exempt:
                continue
            value = self.value(f"{where}.{name}", before.get(name, ABSENT), change)
            if value is before.get(name, ABSENT):
                continue
            if name in cells:
                cells[name].cell_contents = value
            elif sort is Sort.ARRAY:
                writing_back.set_field(owner, name, value)
            elif sort is Sort.OBJECT:
                object.__setattr__(owner, name, value)
            elif isinstance(owner, type) or (hasattr(owner, "__closure__") and name != "__self__"):
                setattr(owner, name, value)

    def _entry(self, where: str, present: Any, payload: dict[str, Any]) -> object:
        is_own = self._may_refill(present) if payload["whole"] else not self._known.name_of(present, Sort.STATEFUL)
        if classes.code_name(type(present)) != payload["class"] or not is_own:
            if self.is_early and not payload["whole"]:
                return present
            # Training has made it, as with `best = copy.deepcopy(model)`.
            models = [one for one in self._known.objects.values() if classes.code_name(type(one)) == payload["class"]]
            if not models or not hasattr(models[0], "parameters"):
                raise Missing(f"{where} was a {payload['class'][1]}")
            present = copy.deepcopy(models[0])
        entry = self._variables.entry_for(present, self._known)
        assert entry is not None
        try:
            entry.check(payload["state"], exact=True)
            entry.load(secrets.filled_in(payload["state"], entry.state()), payload["notes"], exact=True)
        except Exception as error:
            raise Missing(f"{where} does not take its saved state ({error})") from error
        if entry.attributes:
            for problem in entry.attributes.restore(payload["attributes"]):
                raise Missing(where + problem)
            entry.attributes.settle()
        return present

    def _file(self, where: str, present: Any, payload: tuple[str, int, int | None]) -> object:
        saved = open_files.Position(*payload)
        if open_files.is_read(present) and not open_files.move(present, saved):
            raise Missing(f"{where} was at a place in the file {saved.name!r} that it does not have now")
        return present

    def _recipe(self, where: str, present: Any, name: list[str]) -> object:
        if recipes.name_of(present) != name:
            raise Missing(f"{where} was {name[1].partition('[')[0]}")
        return present

    def _memoized(self, where: str, present: Any, payload: Any) -> object:
        if type(present) is memoized.WRAPPER:
            for arguments in memoized.restore(present, payload):
                raise Missing(f"{where} had kept another result for the arguments {arguments}")
        return present

    def _iterator(self, where: str, present: Any, place: str) -> object:
        if self._sorter.sort(present) is not Sort.ITERATOR or not iterators.run_on(present, place, self._steps_done):
            raise Missing(f"{where} was an iterator that had come further")
        return present
