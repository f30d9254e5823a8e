"""Saves what training has changed in an object beyond its `state_dict()`, and in all that the object holds.

Each object is noted when the `Run` is made, and compared at each save. An attribute that differs is stored under its
path, such as `.blocks[2].temperature`. Those that never change are options, which a user may edit between launches.

A resume sets and deletes the same attributes, and restores `training`, `requires_grad` and buffers that are not
persistent. It writes into the arrays, containers, generators and iterators that training changed in place, so other
references to them stay good. It builds the objects that training made from their classes and fields. It also repeats
`add_param_group`, the adding or resizing of a buffer, and the removal of a hook.

Each save reads all that the entries hold, including a dataset's lists and arrays. It skips a memory map, a large
read-only array, and a tensor above 16 MiB that torch has seen no write to.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint import views
from dist_repro.checkpoint.encoding import can_store
from dist_repro.checkpoint.packing import NotPacked, Packer, Why, items_of
from dist_repro.process.counters import is_iterator
from dist_repro.rng import global_generators
from dist_repro.rng.global_generators import counters
from dist_repro.state import clocks, iterators, memoized, open_files, recipes, signatures, writing_back
from dist_repro.state.heap import CONTENTS, OF_DATA, Boundary, Heap, Reading
from dist_repro.state.inspection import INSPECTORS, Hooks
from dist_repro.state.signatures import SCALARS
from dist_repro.state.sorts import Sort
from dist_repro.state.unsaved import Change, History, Unsaved
from dist_repro.state.writing_back import DELETED, MEMORY_OF, PACKED, Values

__all__ = ["Attributes", "Boundary", "Changes"]


class Changes(NamedTuple):
    values: Values
    #: The paths of those that have changed but are not saved.
    suspects: list[str]
    #: By path, what a resumed script must come to have by itself. See `History.expected`.
    expected: dict[str, list[str]] = {}  # noqa: RUF012 (nothing changes it)
    #: The path and the type of a value that has changed, that may matter, and that cannot be stored.
    refusal: str | None = None


class Attributes:
    """Follows the objects that some roots reach, and finds what has changed in them since it was made."""

    def __init__(self, roots: Mapping[str, object], boundary: Boundary, *, of_data: bool = False) -> None:
        self.heap = Heap(roots, boundary, OF_DATA if of_data else signatures.EXACT)
        #: The generators that were reached last.
        self.generators = [one for name in self.heap.first if global_generators.kind_of(one := self.heap.get(name))]
        #: The paths that only hold what a dataset has loaded.
        self.caches: Collection[str] = ()
        #: The arrays and long containers that have been seen to change, and so need not be read again.
        self.changed: set[str] = set()
        #: The attributes that a checkpoint has as deleted, and that the script may still want to delete itself.
        self._to_delete: list[str] = []
        self._history = History(self.heap)

    # Finding

    def _differing(self, names: Collection[str], seen: set[str], *, contents: bool = True) -> Iterator[Change]:
        """Yield the changes in these objects, and in all that they still hold."""
        heap, waiting = self.heap, deque(names)
        while waiting:
            name = waiting.popleft()
            if name in seen or name not in heap.first or (value := heap.get(name)) is None:
                continue
            seen.add(name)
            first, fields, sort = heap.first[name], heap.fields(value), heap.sorter.sort(value)
            is_costly = name in heap.whole or sort in (Sort.ARRAY, Sort.LEAF)
            is_known = is_costly and (name in self.changed or not contents)
            now = Reading(
                {field: heap.token(item) for field, item in fields.items()},
                first.contents if is_known else heap.contents(name, value),
                type(value),
            )
            if now.cls is not first.cls and heap.sorter.is_users(now.cls):
                yield Change(f"{name}.__class__", name, "__class__", now.cls)
            if now.fields != first.fields:
                for field in {**first.fields, **fields}:
                    is_exempt = field not in fields and field in objects.attributes_of(value)
                    if now.fields.get(field) != first.fields.get(field) and not is_exempt:
                        yield Change(f"{name}.{field}", name, field, fields.get(field, ...))
            if now.contents != first.contents or name in self.changed:
                self.changed.update([name] if is_costly else [])
                yield Change(name + CONTENTS, name, None, value)
            waiting += heap.below(name, now)

    def new_objects(self) -> dict[str, object]:
        """By path, the objects that training has made and put into attributes."""
        found = self._differing(self.heap.roots, set(), contents=False)
        kept = (Sort.ARRAY, Sort.CONTAINER, Sort.LEAF, Sort.OBJECT, Sort.STATEFUL)
        new = (one for one in found if one.field and self.heap.sorter.sort(one.value) in kept)
        return {one.path: one.value for one in new if self.heap.name_anywhere(one.value) is None}

    def plain_values(self) -> Values:
        """All numbers and flags, changed or not, for an object that a resume may have to copy from another."""
        fields = ((name, self.heap.fields(self.heap.get(name))) for name in self.heap.first)
        found = {f"{name}.{field}": value for name, own in fields for field, value in own.items()}
        return {path: (value, False) for path, value in found.items() if type(value) in (bool, int, float)}

    def changed_numbers(self) -> Values:
        """The numbers, flags and texts that have changed."""
        found = self._differing(self.heap.roots, set(), contents=False)
        return {one.path: (one.value, False) for one in found if one.field and type(one.value) in SCALARS}

    def set_numbers(self, values: Values) -> None:
        """Go back to what `changed_numbers` has returned."""
        self.reset_others(values)
        writing_back.write(self.heap, values, uses_up=False)

    def can_save(self, value: object) -> bool:
        return not _Saving(self.heap).add(Change("", "", "", value))

    def changes(self) -> Changes:
        """What a checkpoint must hold. Its arrays are the objects' own."""
        seen, saving, unsaved = set[str](), _Saving(self.heap), list[Unsaved]()
        found = list(self._differing(self.heap.roots, seen))
        caches = self._caches_among(found)
        for change in (one for one in found if one.path not in caches):
            saving.bases.add(change.value)
        while found:
            for change in found:
                unsaved += [] if change.path in caches else saving.add(change)
            found = list(self._differing(saving.take_names(), seen)) or list(self._sharing(saving, seen))
        saving.add_flat_buffers()
        verdict = self._history.judge(saving.plain, unsaved)
        values: Values = {one.path: (one.value, False) for one in saving.plain if one.path not in verdict.markers}
        values.update(saving.states)
        if saving.numbers:
            values[PACKED] = {"tables": saving.packer.tables, "paths": saving.numbers}, False
        if deleted := sorted({*saving.deleted, *self._to_delete}):
            values[DELETED] = deleted, False
        self.generators = [one for name in seen if global_generators.kind_of(one := self.heap.get(name))]
        self.generators += saving.generators
        suspects = [*(one.change.path for one in unsaved), *verdict.markers, *caches]
        suspects = [path.removesuffix(CONTENTS) for path in suspects]
        return Changes(values, suspects, verdict.expected, verdict.refusal)

    def _sharing(self, saving: _Saving, seen: Collection[str]) -> Iterator[Change]:
        """What a long container holds has no names. If a new value shares some of that, they are saved together."""
        heap = self.heap
        for name in sorted(heap.whole - self.changed) if saving.numbers and not heap.is_of_data else ():
            if name in seen and signatures.holds_any(heap.get(name), saving.packer.numbers, heap.name_anywhere):
                self.changed.add(name)
                yield Change(name + CONTENTS, name, None, heap.get(name))

    def _caches_among(self, found: list[Change]) -> list[str]:
        """Leave out all of a dataset's caches, or none: one of them may say what another holds."""
        caches = [one for one in found if one.path.removesuffix(CONTENTS) in self.caches]
        owners = {one.path.rpartition(".")[0] for one in caches}
        if any(one.owner in owners and type(one.value) is bool and one.path not in self.caches for one in found):
            return []  # it may say that the cache is full
        trial = _Saving(self.heap)
        is_small = signatures.is_within([one.value for one in caches], signatures.SMALL)
        if is_small and not any(map(trial.add, caches)) and signatures.is_within(trial.packer.tables, signatures.SMALL):
            return []  # it costs little to be safe
        return [one.path for one in caches]

    # Restoring

    def restore(self, values: Values, *, uses_up: bool = False) -> list[str]:
        """Write saved values back, and describe those that have no place now. `settle` must follow.

        With `uses_up`, the memory of large saved arrays is given back while they are copied.
        """
        self._to_delete = list(values[DELETED][0]) if DELETED in values else []
        self._history.restored(values)
        return writing_back.write(self.heap, values, uses_up=uses_up)

    def settle(self) -> None:
        """Delete the attributes that the saved run had deleted."""
        while self._to_delete:
            writing_back.assign(self.heap, self._to_delete.pop(), ...)

    def reset_others(self, values: Values) -> None:
        """Give each number or flag that is not among the values its first value again."""
        for one in self._differing(self.heap.roots, set(), contents=False):
            first: Any = self.heap.first[one.owner].fields.get(one.field or "")
            was_number = type(first) is tuple and first[0] in (bool, int, float) and one.field != "training"
            if was_number and type(one.value) in SCALARS and not writing_back.covers(values, one.path):
                writing_back.assign(self.heap, one.path, float.fromhex(first[1]) if first[0] is float else first[1])


class _Saving:
    """Collects the changes of one save."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self.bases = views.Bases(
            lambda: [*heap.arrays_anywhere(), *(array for _, array in self._of_optimizers.values())]
        )
        self.packer = Packer(can_store, self._outside, self.bases)
        #: Numbers, texts and flags; the states of generators, iterators and files; and by path, what is packed.
        self.plain: list[Change] = []
        self.states: Values = {}
        self.numbers: dict[str, int] = {}
        self.deleted: list[str] = []
        self.generators: list[object] = []
        self._referred: list[str] = []

    @functools.cached_property
    def _of_optimizers(self) -> dict[int, tuple[str, object]]:
        others = self._heap.others.items()
        return {
            id(one): (prefix + name, one) for prefix, heap in others for name, one in heap.optimizer_parts().items()
        }

    def _outside(self, value: object) -> str | None:
        if (name := self._heap.name_anywhere(value)) is not None:
            self._referred.append(name)
        elif id(value) in self._heap.boundary.entries:
            raise NotPacked(Why.RESOURCE, value)
        elif id(value) in self._of_optimizers:
            return self._of_optimizers[id(value)][0]
        return name

    def take_names(self) -> list[str]:
        """The objects that new values have referred to since the last call."""
        names, self._referred = self._referred, []
        return names

    def add(self, change: Change) -> list[Unsaved]:
        """Return what is left out of it."""
        value: Any = change.value
        try:
            if change.field is None:
                return self._add_contents(change)
            if value is ...:
                self.deleted.append(change.path)
            elif self._is_clock_reading(change):
                pass
            elif type(value) in SCALARS:
                self.plain.append(change)
            else:
                self._refuse_code(change)
                self.numbers[change.path] = self.packer.add(
                    list(value) if type(value) is Hooks else value, change.field
                )
                self.generators += [value] if global_generators.kind_of(value) else []
        except NotPacked as error:
            state = signatures.sign(value, name_of=self._refer) if not self._heap.is_of_data else None
            is_launchs = type(value) is not Hooks and self._heap.sorter.sort(value) is Sort.LAUNCH
            recipe = recipes.name_of(value) if is_launchs and not self._heap.is_of_data else None
            if recipe and recipe != self._heap.recipes.get(change.path):
                return [Unsaved(change, Why.CODE, recipe[1], state)]
            why = Why.RESOURCE if is_launchs else error.why
            if why is Why.DATA and self._heap.is_of_data and not is_iterator(value):
                why = Why.CODE  # a dataset's reader or tokenizer, which the script can make again
            return [Unsaved(change, why, str(error), state)]
        return []

    def add_flat_buffers(self) -> None:
        """Note the weights, moments and gradients that lie in an array of this save."""
        for base in self.bases.flat_buffers():
            is_saved = id(base) in self.packer.numbers or self._heap.name_of(base) is not None
            for tensor in self.bases.inside(base) if is_saved else ():
                if name := self._outside(tensor):
                    self.numbers[MEMORY_OF + name] = self.packer.add([base, *views.place(base, tensor)])

    def _refer(self, value: object) -> str | None:
        name = self._heap.name_anywhere(value)
        self._referred += [] if name is None else [name]
        return name

    def _is_clock_reading(self, change: Change) -> bool:
        if not clocks.is_clock_reading(change.value, timed=True):
            return False
        owner = self._heap.get(change.owner)
        return clocks.is_clock_reading(change.value, timed=change.field in clocks.timed_attributes(type(owner)))

    def _refuse_code(self, change: Change) -> None:
        """A hook has a handle, and a layer's weights have an optimizer. Neither would know of one that we had built."""
        heap, value = self._heap, change.value
        if type(value) is Hooks:
            first: Any = heap.first[change.owner].fields.get(change.field or "", (Hooks, ()))
            for hook in (hook for hook in value if heap.token(hook) not in first[1]):
                raise NotPacked(Why.CODE, hook)
        owner = heap.get(change.owner)
        is_new = id(owner) in heap.boundary.covered and heap.name_anywhere(value) is None
        if is_new and any(inspector.is_layer_with_weights(owner, value) for inspector in INSPECTORS.active()):
            raise NotPacked(Why.CODE, value)

    def _add_contents(self, change: Change) -> list[Unsaved]:
        value: Any = change.value
        sort, name = self._heap.sorter.sort(value), change.owner.rpartition(".")[2]
        if kind := global_generators.kind_of(value):
            self.states[change.path] = kind.pack(kind.get(value)), True
        elif sort is Sort.FILE:
            then: Any = self._heap.first[change.owner].contents
            if then and then[1] == open_files.size(value):
                self.states[change.path] = tuple(open_files.position(value)), True
        elif sort is Sort.MEMOIZED:
            self.states[change.path] = memoized.states(value), True
        elif sort is Sort.ITERATOR:
            self.states[change.path] = (iterators.place(value), counters.step + 1), True
        elif sort is Sort.CONTAINER:
            return self._add_items(change, dict(items_of(value)) if isinstance(value, dict) else list(value), name)
        elif sort is not Sort.LAUNCH:
            plain = np.asarray(value) if isinstance(value, np.ndarray) else value
            self.numbers[change.path] = self.packer.add(plain, name, twin=True)
        return []

    def _add_items(self, change: Change, items: Any, name: str) -> list[Unsaved]:
        """An open file or a function among the items does not cost the others. `...` takes its place."""
        try:
            self.numbers[change.path] = self.packer.add(items, name)
            return []
        except NotPacked as error:
            if error.why is Why.DATA or (self._heap.is_of_data and error.why is Why.RESOURCE):
                raise
        unsaved = []
        for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
            try:
                if type(item) not in SCALARS:
                    self.packer.add(item, name)
            except NotPacked as error:
                place = Change(f"{change.owner}[{key!r:.80}]", change.owner, None, item)
                items[key] = ...
                unsaved.append(Unsaved(place, error.why, str(error), signatures.sign(item, name_of=self._refer)))
        if isinstance(items, dict):  # a flag may say that the file is open
            items = {key: ... if item is True else item for key, item in items.items()}
        self.numbers[change.path] = self.packer.add(items, name)
        return unsaved
