"""Finds what training has changed in the script's variables, and in all that they hold.

Each value is looked at as training begins, and again at each save. What differs becomes a `Change`, which holds only
plain values and arrays.
"""

from __future__ import annotations

import functools
import io
import re
import types
import weakref
from collections import deque
from collections.abc import Sized
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint import classes, leaves, tensor_fields, views
from dist_repro.checkpoint.encoding import Encoder, can_store
from dist_repro.checkpoint.packing import NotPacked, Packer, Why
from dist_repro.errors import ReproError
from dist_repro.process import secrets
from dist_repro.state import attributes, clocks, iterators, memoized, open_files, recipes, signatures
from dist_repro.state.changes import MAX_PARTS, Change, Changes, below
from dist_repro.state.inspection import synchronize
from dist_repro.state.known import Known
from dist_repro.state.sorts import Sort, parts_of
from dist_repro.state.variables import Met, Seen, Variables
from dist_repro.trace import fingerprints

#: Of what is nested deeper, we only see whether it is replaced.
_MAX_DEPTH = 16
#: How the names of the classes of weights end.
_WEIGHTS = ("Parameter", "Variable")
#: What the script never writes to is only sampled.
_GLANCE = signatures.Effort(1 << 20, is_glance=True)


class Unstorable(Exception):
    """Its text is a path, and what stands there."""


class Search:
    """One look through the variables. An object that several of them hold is saved once."""

    def __init__(self, variables: Variables, *, everything: bool = False) -> None:
        """With `everything`, all small values count as changed."""
        synchronize()
        self._variables, self._sorter, self._everything = variables, variables.sorter, everything
        self._known = Known(variables.registry)
        self.met: Met = {}
        self._saved: dict[int, tuple[str, object]] = {}
        #: Those whose parts are being compared, and those that were found unchanged.
        self._open: set[int] = set()
        self._unchanged: set[int] = set()
        #: By path, what has packed the value there.
        self._packers: dict[str, Packer] = {}
        self._bases = views.Bases(self._known.arrays)

    def is_trained(self, value: object) -> bool:
        """Whether it is a model or an optimizer in `state`."""
        return id(value) in self._known.trained

    # Looking

    def look(self, where: str, value: Any, *, quick: bool = False, depth: int = 0) -> Seen:
        sort = self._sorter.sort(value)
        if sort is Sort.VALUE:
            return Seen(sort, (type(value), _value_signature(value)))
        if name := self._known.name_of(value, sort):
            return Seen(Sort.LAUNCH, name, identity=id(value))
        if sort is Sort.LEAF and leaves.is_in_shared_memory(value):
            sort = Sort.LAUNCH  # outside `state` it is a message between processes, such as a flag to stop
        if sort is Sort.LAUNCH and recipes.parts_of_loader(value):
            sort = Sort.OBJECT
        if sort is Sort.LAUNCH:
            return Seen(Sort.LAUNCH, recipe=recipes.name_of(value))
        if id(value) in self.met:
            first, seen, _ = self.met[id(value)]
            return replace(seen, alias=first)
        if depth > _MAX_DEPTH and sort in (Sort.OBJECT, Sort.CONTAINER, Sort.CODE):
            return Seen(Sort.UNKNOWN, signatures.sign(value, name_of=self._name_so_far))
        seen = Seen(sort, self._signature(value, sort, quick=quick), identity=id(value))
        seen.recipe = recipes.name_of(value) if sort is Sort.OBJECT else None
        self.met[id(value)] = where, seen, value
        if sort is Sort.ARRAY:
            seen.reference = weakref.ref(value)
        if sort in (Sort.ARRAY, Sort.OBJECT, Sort.CODE) or (sort is Sort.CONTAINER and not _is_whole(value)):
            seen.parts = {}
            for key, item in self._parts(where, value, sort).items():
                seen.parts[key] = self.look(below(where, key, sort), item, quick=quick, depth=depth + 1)
        if sort is Sort.CONTAINER and self._has_fields(value):
            fields = self._parts(where, value, Sort.OBJECT).items()
            seen.fields = {
                name: self.look(f"{where}.{name}", one, quick=quick, depth=depth + 1) for name, one in fields
            }
        return seen

    def _has_fields(self, container: Any) -> bool:
        """A dict may be its own `__dict__`, and then has only its items."""
        is_own = type(container) not in (dict, list, tuple) and self._sorter.is_users(type(container))
        return is_own and getattr(container, "__dict__", None) is not container

    def _parts(self, where: str, value: Any, sort: Sort) -> dict[Any, Any]:
        found = parts_of(value, sort, self._sorter)
        if sort is Sort.CONTAINER or not found:
            return found
        timed = self._variables.timed | (clocks.timed_attributes(value.__class__) if sort is Sort.OBJECT else set())
        return {name: item for name, item in found.items() if self._variables.follows(where, name, item, timed)}

    def _signature(self, value: Any, sort: Sort, *, quick: bool) -> object:
        if sort in (Sort.ARRAY, Sort.LEAF) or (sort is Sort.CONTAINER and _is_whole(value)):
            return signatures.sign(value, _GLANCE if quick else signatures.EXACT, self._name_in_state)
        if sort is Sort.STATEFUL and (entry := self._variables.entry_for(value, self._known)):
            changed = entry.attributes.changes() if entry.attributes else attributes.Changes({}, [])
            notes = entry.notes() if entry.is_optimizer() else None  # gradients gather before its first update
            return signatures.sign([entry.state(), notes, changed.values, changed.refusal])
        if sort is Sort.CONTAINER:
            return type(value), tuple(value) if isinstance(value, dict) else len(value)
        if sort is Sort.MEMOIZED:
            return signatures.sign(memoized.states(value))
        if sort is Sort.FILE:
            return open_files.position(value), open_files.size(value)
        if sort is Sort.ITERATOR:
            return object() if iterators.is_hidden(value) else iterators.place(value)
        if sort is Sort.CODE:
            return classes.code_name(value)
        if sort is Sort.UNKNOWN:
            return id(value), len(value) if isinstance(value, Sized) else None
        return str(value) if sort is Sort.TEXT else type(value)

    def _name_in_state(self, value: object) -> str | None:
        return self._known.name_of(value, Sort.ARRAY if type(value).__name__.endswith(_WEIGHTS) else None)

    def _name_so_far(self, value: object) -> str | None:
        return self.met[id(value)][0] if id(value) in self.met else self._name_in_state(value)

    # Comparing

    def _packed(self, where: str, value: Any, first: Seen | None) -> Change:
        """All of a value at once. It may refer to what `state` holds, and to values that are saved before it."""

        def outside(item: object) -> str | None:
            if item is not value and id(item) in self._saved:
                return self._saved[id(item)][0]
            is_shared = id(item) in self._variables.identities and id(item) in self.met
            if is_shared and item is not value and not isinstance(item, (tuple, *classes.CODE)):
                raise NotPacked(Why.CODE, item)  # another variable has it from the start, and must go on sharing it
            return self._name_in_state(item)

        packer = Packer(can_store, outside)
        packer.bare = value if self._sorter.sort(value) is Sort.CONTAINER and self._has_fields(value) else None
        packer.add(value)
        self._packers[where] = packer
        is_same = first is not None and first.identity == id(value) and not self._variables.changed.get(where)
        return "packed", {"tables": packer.tables, "in place": is_same}

    def change(self, where: str, value: Any, first: Seen | None, now: Seen | None = None) -> Change | None:
        """What a resume must put back. With no `first`, that is all of the value."""
        now = now or self.look(where, value)
        is_new = first is None or where in self._variables.changed
        if now.sort not in (Sort.OBJECT, Sort.CODE, Sort.LAUNCH, Sort.UNKNOWN):
            is_new |= _name_in(where) in self._variables.set_early
        if self._everything and now.sort in (Sort.VALUE, Sort.ARRAY, Sort.CONTAINER):
            is_new |= signatures.is_within(value, signatures.SMALL)
        if now.recipe and (is_new or first is None or first.recipe != now.recipe):
            return "recipe", now.recipe
        is_same = first is not None and first.identity == now.identity
        if not is_same and now.identity in self._variables.identities:
            first = None  # it is another variable's, as after `current = harder`
        differs = is_new or first is None or (first.sort, first.signature) != (now.sort, now.signature)
        if now.sort is Sort.LAUNCH:
            return ("state", now.signature) if (differs or not is_same) and now.signature else None
        if id(value) in self._saved and (now.sort is not Sort.VALUE or type(value) is float):
            path, is_shared = self._saved[id(value)][0], is_same and now.sort is not Sort.VALUE and not is_new
            return None if is_shared and id(value) in self._open else ("shared" if is_shared else "alias", path)
        for path, packer in self._packers.items() if now.sort is not Sort.VALUE else ():
            if id(value) in packer.numbers:
                return "packed with", (path, packer.numbers[id(value)])
        if is_same and id(value) in self._unchanged and not is_new:
            return None
        if now.sort in (Sort.CONTAINER, Sort.OBJECT, Sort.CODE):
            self._open.add(id(value))
            try:
                own = self._of_parts(where, value, first, now, differs=differs)
                return own if now.fields is None else self._of_container(where, value, own, first, now)
            finally:
                self._open.discard(id(value))
        if now.sort is Sort.ARRAY:
            return self._of_array(where, value, first, now, differs=differs or (bool(now.parts) and not is_same))
        if not differs:
            return None
        if now.sort is not Sort.VALUE or type(value) is float:
            self._saved[id(value)] = where, value
        return self._of_leaf(where, value, first, now.sort)

    def _of_array(self, where: str, value: Any, first: Seen | None, now: Seen, *, differs: bool) -> Change | None:
        self._saved[id(value)] = where, value
        own = self._of_values(where, value, first) if differs else None
        is_in_place = own is None or own[0] == "contents"
        if is_in_place:
            self._bases.add(value)
        before = (first.parts if first and is_in_place else None) or {}
        parts = self._parts(where, value, Sort.ARRAY)
        parts = {name: parts[name] for name in parts if is_in_place or name not in tensor_fields.IN_A_COPY}
        changed, without = self._of_fields(where, parts, before, now.parts or {})
        without = without if is_in_place else []
        held = self._bases.inside(value) if own and own[0] != "view" else []
        inside = {self._known.name_of_array(one): views.place(value, one) for one in held}
        if changed or without or inside:
            return "tensor", {"own": own, "parts": changed, "without": without, "inside": inside}
        if own is None:
            del self._saved[id(value)]
        return own

    def _of_container(self, where: str, value: Any, own: Change | None, first: Seen | None, now: Seen) -> Change | None:
        self._saved[id(value)] = where, value
        before = (first.fields if first and first.identity == now.identity else None) or {}
        changed, without = self._of_fields(where, self._parts(where, value, Sort.OBJECT), before, now.fields or {})
        if changed or without:
            self._unchanged.discard(id(value))
            return "container", {"own": own, "parts": changed, "without": without}
        if own is None:
            del self._saved[id(value)]
        return own

    def _of_fields(
        self, where: str, fields: dict[str, Any], before: dict[str, Seen], now: dict[str, Seen]
    ) -> tuple[Changes, list[str]]:
        """The changes to the attributes of a tensor or a container, and the names of those that are gone."""
        changes = {
            name: self.change(f"{where}.{name}", fields[name], before.get(name), now.get(name)) for name in fields
        }
        had = {*before, *self._variables.changed_attributes.get(where, ())}
        return {name: one for name, one in changes.items() if one}, sorted(had - fields.keys())

    def _of_values(self, where: str, array: Any, first: Seen | None) -> Change | None:
        values = signatures.detached(array)
        if not can_store(values):
            if type(array) is np.ndarray:
                return self._of_leaf(where, array, first, Sort.ARRAY)
            raise Unstorable(f"{where} is a {type(array).__name__} ({getattr(array, 'layout', array.dtype)})")
        if first and first.reference and first.reference() is array and not self._variables.changed.get(where):
            return "contents", values
        if getattr(array, "requires_grad", False):
            return "parameter" if array.is_leaf else "result", values
        if (base := self._bases.add(array)) is None:
            return "value", values
        name = self._known.name_of_array(base) or (self._saved.get(id(base)) or self.met[id(base)])[0]
        places = {name: views.place(base, array)}  # a key is never taken for a secret
        return "view", (values, places)

    def _of_leaf(self, where: str, value: Any, first: Seen | None, sort: Sort) -> Change | None:
        if sort is Sort.VALUE:
            name = _name_in(where)
            return None if type(value) is str and secrets.is_secret(name, value, secrets.known()) else ("value", value)
        if sort is Sort.MEMOIZED:
            return ("memoized", states) if (states := memoized.states(value)) else None
        if sort is Sort.TEXT:
            return "text", (type(value).__name__, leaves.TEXTS[type(value)].take_apart(value))
        if sort is Sort.FILE:
            then: Any = first.signature if first and first.sort is sort else (None, 0)
            is_written = value.writable() and not then[1] == open_files.size(value) != 0
            return None if is_written else ("file", tuple(open_files.position(value)))
        if sort is Sort.ITERATOR and not iterators.is_hidden(value):
            return "iterator", iterators.place(value)
        if sort is Sort.STATEFUL and (first is None or first.sort is not sort) and leaves.leaf_of(value):
            return self._packed(where, value, first)  # a generator that training has made
        if sort is Sort.STATEFUL and (entry := self._variables.entry_for(value, self._known)):
            changed = entry.attributes.changes() if entry.attributes else attributes.Changes({}, [])
            if changed.refusal:
                raise Unstorable(where + changed.refusal)
            is_copy = (first is None or where in self._variables.changed) and entry.is_model()
            plain = entry.attributes.plain_values() if is_copy and entry.attributes else {}
            return "entry", {
                "class": classes.code_name(type(value)),
                "whole": first is None,
                "state": entry.state(),
                "notes": entry.notes(),
                "attributes": {**plain, **changed.values},
            }
        if sort is Sort.STATEFUL:
            return None
        try:
            return self._packed(where, value, first)
        except NotPacked as error:
            raise Unstorable(
                f"{where} is {'' if sort is self._sorter.sort(value) else 'nested deep, and holds '}a {error}"
            ) from None

    def _of_parts(self, where: str, value: Any, first: Seen | None, now: Seen, *, differs: bool) -> Change | None:
        sort, cls = now.sort, type(value)
        if now.parts is None and not differs:
            return None
        self._saved[id(value)] = where, value
        is_bound = isinstance(value, (functools.partial, types.MethodType)) and differs
        if is_bound or (sort is Sort.CONTAINER and _is_whole(value)):
            with suppress(NotPacked):
                return self._packed(where, value, first)
        if sort is Sort.CONTAINER and differs and _is_flat(value) and not (isinstance(value, dict) and first):
            return "value", value
        is_alike = first is not None and first.sort is sort and (sort is Sort.CONTAINER or not differs)
        before = (first.parts if first and is_alike else None) or {}
        parts, looks = self._parts(where, value, sort), now.parts or {}
        changes: Changes = {}
        for key in parts if sort is Sort.CONTAINER else sorted(parts, key=lambda name: views.turn(parts[name])):
            changes[key] = self.change(below(where, key, sort), parts[key], before.get(key), looks.get(key))
        opened = any(self._is_new_resource(item, changes.get(key), before.get(key)) for key, item in parts.items())
        if not (differs or any(changes.values())) or (opened and sort is Sort.CONTAINER):  # such as a list of futures
            del self._saved[id(value)]
            self._unchanged.add(id(value))
            return None
        if sort is Sort.CONTAINER:
            return "items", {"form": _form(value), "items": changes}
        # A flag such as `opened` must not come back without its file.
        changed = {key: one for key, one in changes.items() if one and not (opened and one[1] is True)}
        if sort is Sort.CODE:
            return "code", {"name": now.signature, "parts": changed, "whole": not is_alike}
        if not is_alike:
            changed |= self._clock_readings(value)
        return "object", {"class": classes.code_name(cls), "parts": changed, "whole": not is_alike and not opened}

    def _clock_readings(self, value: Any) -> dict[str, Change]:
        """An object that a resume builds needs these too, as when a record says when it was made."""
        timed = self._variables.timed | clocks.timed_attributes(value.__class__)
        return {
            name: ("clock", self._of_leaf(name, item, None, self._sorter.sort(item)))
            for name, item in objects.followed_attributes(value).items()
            if clocks.is_clock_reading(item, timed=name in timed) and self._sorter.sort(item) in (Sort.VALUE, Sort.TEXT)
        }

    def _is_new_resource(self, value: object, change: Change | None, first: Seen | None) -> bool:
        is_resource = isinstance(value, io.IOBase) or (change is None and self._sorter.sort(value) is Sort.LAUNCH)
        return is_resource and (first is None or first.sort not in (Sort.LAUNCH, Sort.FILE))


def _is_whole(container: Any) -> bool:
    """Whether it is judged and stored as a whole, since it is long or has objects for keys."""
    keys = container if isinstance(container, dict) else ()
    return len(container) > MAX_PARTS or not all(type(key) in signatures.SCALARS or _is_plain(key) for key in keys)


def _is_plain(key: object) -> bool:
    return not leaves.is_array(key) and can_store(key)


def _name_in(where: str) -> str:
    """The variable, attribute or key at the end of a path."""
    return re.split(r"[:.]|\['", where)[-1].removesuffix("']")


def _value_signature(value: object) -> object:
    return value if type(value) in (int, bool, str, bytes) else fingerprints.of([value, repr(value)[:200]]).result()


def _is_flat(container: Any) -> bool:
    """Whether it is a built-in container of plain values, and so is stored as it is."""
    items = [*container, *container.values()] if isinstance(container, dict) else container
    return type(container) in (dict, list, tuple, deque) and signatures.SCALARS.issuperset(map(type, items))


def _form(container: Any) -> object:
    """An empty container of its type, or the name of a type that a checkpoint cannot hold."""
    with suppress(ReproError, AttributeError, TypeError):
        empty = () if type(container) is tuple else container.copy()
        if empty:
            empty.clear()
        Encoder().encode(empty, "")
        if type(empty) is type(container):
            return empty
    return {"class": classes.code_name(type(container))}
