"""Undoes what a resumed script does to its `state` on the way back to the point at which it was saved."""

from __future__ import annotations

from collections.abc import Collection
from typing import Callable

from dist_repro.checkpoint.encoding import copy_of
from dist_repro.cluster.group import Cluster
from dist_repro.errors import ReproError
from dist_repro.state import signatures
from dist_repro.state.entries import Entry
from dist_repro.state.inspection import synchronize, synchronized
from dist_repro.state.registry import Registry, path
from dist_repro.state.writing_back import Values, without_packed
from dist_repro.trace import fingerprints

#: Collective: loads these entries from the checkpoint again.
ReadAgain = Callable[[Collection[str]], None]

#: The bytes from which an entry is read again, and not copied.
_LARGE = 1 << 20


def _fingerprint(entry: Entry) -> str:
    return fingerprints.of([entry.state(), entry.notes()]).result()


def _is_large(entry: Entry) -> bool:
    return entry.sharded or not signatures.is_within([entry.state(), entry.notes()], _LARGE)


def _attributes(entry: Entry) -> Values:
    return entry.attributes.changes().values if entry.attributes else {}


def _signature(values: Values) -> object:
    return fingerprints.of(values).result()


class Undo:
    """Make it when the state has been loaded. Without `read_again`, it holds a copy of large entries too."""

    def __init__(self, cluster: Cluster, registry: Registry, read_again: ReadAgain | None) -> None:
        self._cluster, self._registry, self._read_again = cluster, registry, read_again
        synchronize()
        everything = registry.all_entries()
        self._entries = {
            name: one for name, one in everything.items() if name not in registry.loaders and one.comparable
        }
        self._fingerprints = {name: _fingerprint(entry) for name, entry in self._entries.items()}
        self._copies = {
            name: copy_of([entry.state(), entry.notes()], registry.meshes, to_device=entry.to_device)
            for name, entry in self._entries.items()
            if read_again is None or not (_is_large(entry) or (registry.meshes and entry.is_saved_by_user()))
        }
        #: By entry, a signature of its changed attributes, and a copy of them. Of large ones, only the plain values.
        self._signatures: dict[str, object] = {}
        self._attributes: dict[str, Values] = {}
        self._partial: set[str] = set()
        for name, entry in everything.items():
            values = _attributes(entry)
            self._signatures[name] = _signature(values)
            if read_again is not None and not signatures.is_within(values, _LARGE):
                self._partial.add(name)
                values = without_packed(values)
            self._attributes[name] = copy_of(values)
        self._positions = {name: loader.reader.passes.position() for name, loader in registry.loaders.items()}

    def of_datasets(self) -> None:
        """Put back the attributes of the datasets and samplers. It is not collective."""
        for name, loader in self._registry.loaders.items():
            if not loader.reader.passes.unstepped_batches():  # or fetching the step's batch has changed them
                self._put_attributes_back(name, loader)

    def _put_attributes_back(self, name: str, entry: Entry) -> None:
        if entry.attributes and self._differs(name):
            entry.attributes.reset_others(self._attributes[name])
            for problem in entry.attributes.restore(copy_of(self._attributes[name])):
                raise ReproError(f"The script has used {path(name)} since the resume, and {problem}.")

    def _differs(self, name: str) -> bool:
        return _signature(_attributes(self._registry.all_entries()[name])) != self._signatures[name]

    def _changed(self) -> list[str]:
        synchronize()
        found = [name for name, entry in self._entries.items() if _fingerprint(entry) != self._fingerprints[name]]
        return [*found, *filter(self._differs, self._partial)]

    def _uncopied(self) -> list[str]:
        return [*(name for name in self._entries if name not in self._copies), *self._partial]

    def is_due(self) -> bool:
        """Whether anything has changed that `apply` would put back."""
        return bool(self._changed()) or any(map(self._differs, self._signatures))

    def has_all_copies(self) -> bool:
        """Whether nothing would have to be read again."""
        return set(self._uncopied()).isdisjoint(self._changed())

    @synchronized()
    def apply(self, call: str) -> list[str]:
        """Collective: put all back, and return the entries whose state had changed on any rank."""

        def differing() -> list[list[str]]:
            return [self._changed(), self._uncopied()]

        def merged(by_rank: list[list[list[str]]]) -> list[list[str]]:
            return [sorted(set().union(*part)) for part in zip(*by_rank)]

        changed, large = self._cluster.agree(call, differing, merged)
        if again := [name for name in changed if name in large]:
            assert self._read_again is not None
            self._read_again(again)

        def load() -> None:
            for name, entry in self._entries.items():
                if name in changed and name not in again:
                    entry.load(*self._copies[name], exact=True)
                self._put_attributes_back(name, entry)
            self.of_datasets()
            self._registry.settle()
            for name, loader in self._registry.loaders.items():
                loader.reader.passes.put_back(self._positions[name])

        self._cluster.together(call, load)
        return list(map(path, changed))
