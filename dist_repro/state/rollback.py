"""A copy of a run's state in memory, to undo the steps that follow."""

from __future__ import annotations

from dist_repro.checkpoint.encoding import copy_of
from dist_repro.rng.portable import get_rng_state, set_rng_state
from dist_repro.state import signatures
from dist_repro.state.attributes import Attributes
from dist_repro.state.inspection import synchronize, synchronized
from dist_repro.state.registry import Registry
from dist_repro.state.snapshots import Snapshot


def _snapshot(attributes: Attributes) -> Snapshot:
    """It copies the arrays that training has made or changed, and the small ones."""
    heap = attributes.heap

    def may_change(_: str, value: object) -> bool:
        name = heap.name_of(value)
        return name is None or name in attributes.changed or signatures.is_within(value, signatures.SMALL)

    return Snapshot({name: heap.get(name) for name in heap.roots}, heap.boundary, heap.effort, may_change)


class Rollback:
    def __init__(self, registry: Registry) -> None:
        synchronize()
        self._entries = list(registry.all_entries().values())
        self._copies = [
            copy_of([entry.state(), entry.notes()], registry.meshes, to_device=entry.to_device)
            for entry in self._entries
        ]
        self._attributes = [_snapshot(entry.attributes) for entry in self._entries if entry.attributes]
        self._rng = get_rng_state()

    @synchronized()
    def apply(self) -> None:
        for snapshot in self._attributes:
            snapshot.undo_changes()
        for entry, (state, notes) in zip(self._entries, self._copies):
            entry.load(state, notes, exact=True)
        set_rng_state(self._rng)
