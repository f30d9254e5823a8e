"""Remembers what some objects hold, so that changes yet to come can be undone."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Callable

from dist_repro import objects
from dist_repro.checkpoint.encoding import copy_of
from dist_repro.checkpoint.packing import items_of
from dist_repro.errors import ReproError
from dist_repro.rng import global_generators
from dist_repro.state import signatures, writing_back
from dist_repro.state.heap import Boundary, Heap
from dist_repro.state.signatures import Effort
from dist_repro.state.sorts import Sort


class Snapshot:
    def __init__(
        self, roots: Mapping[str, object], boundary: Boundary, effort: Effort, may_change: Callable[[str, Any], bool]
    ) -> None:
        """`may_change` is asked of each array and long container, by name. Only those are copied in depth."""
        self._heap = heap = Heap(roots, boundary, effort)
        self._objects = {name: heap.get(name) for name in heap.first}
        self._fields = {name: objects.attributes_of(one) | heap.fields(one) for name, one in self._objects.items()}
        #: By name, what may restore each one's contents, the cheapest first.
        self._contents = {name: self._copies(name, value, may_change) for name, value in self._objects.items()}

    def _copies(self, name: str, value: Any, may_change: Callable[[str, Any], bool]) -> list[object]:
        sort = self._heap.sorter.sort(value)
        if kind := global_generators.kind_of(value):
            return [kind.pack(kind.get(value))]
        found: list[object] = []
        if sort is Sort.CONTAINER or isinstance(value, (set, bytearray)):
            found.append(dict(items_of(value)) if isinstance(value, dict) else list(value))
        if (sort in (Sort.ARRAY, Sort.LEAF) or name in self._heap.whole) and may_change(name, value):
            with suppress(ReproError):
                found.append(copy_of(found[0] if found else signatures.detached(value)))
        return found

    def undo_changes(self) -> None:
        heap = self._heap
        for name, value in self._objects.items():
            then, now = self._fields[name], heap.fields(value)
            for field in {**heap.first[name].fields, **now}:
                if heap.token(now.get(field, ...)) != heap.first[name].fields.get(field):
                    writing_back.set_field(value, field, then.get(field, ...))
            for contents in self._contents[name]:
                if heap.contents(name, value) != heap.first[name].contents:
                    writing_back.write_into(heap, value, contents)
