"""The plain attributes of the user's objects, which one process shares among all its turns.

A real rank has its own. So each turn's changes are taken out again as it ends, and those that are to last are made on
every process alike.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, Mapping
from typing import Any

import torch

from dist_repro import objects
from dist_repro.integrations import listeners
from dist_repro.integrations.trainer_state import Part
from dist_repro.integrations.virtual import snapshots
from dist_repro.integrations.virtual.snapshots import Change, Snapshot
from dist_repro.torch import private

#: How far below a module or a callback the user's helper objects are looked for.
_DEPTH = 3

Changes = dict[str, Change]


def _is_helper(value: object) -> bool:
    is_data = isinstance(value, (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.Dataset, type))
    is_library = objects.is_library(objects.package_of(type(value).__module__), ())
    return listeners.is_users(type(value)) and not is_library and hasattr(value, "__dict__") and not is_data


class SharedAttributes:
    """Each attribute goes by its path, which ends in its name."""

    def __init__(self, model: torch.nn.Module, parts: Mapping[str, Part]) -> None:
        self._owners: dict[str, tuple[dict[str, Any], Container[str]]] = {}
        #: The ids of the objects that have been added.
        self._seen = {id(part.owner) for part in parts.values()}
        for label, part in parts.items():
            self._add(label, part.owner, part, 0)
        for name, module in model.named_modules(prefix="model"):
            if any(map(listeners.is_users, type(module).__mro__)):  # FSDP2 gives a module a class of torch's
                self._add(name, module, objects.exempt_names(type(module), vars(module)), 0)
        self._snapshots = {path: Snapshot(value) for path, value in self._values().items()}

    def _add(self, path: str, owner: object, exempt: Container[str], depth: int) -> None:
        self._owners[path] = vars(owner), exempt
        for name, value in self._of(path):
            if depth < _DEPTH and _is_helper(value) and id(value) not in self._seen:
                self._seen.add(id(value))
                self._add(f"{path}.{name}", value, objects.exempt_names(type(value), vars(value)), depth + 1)

    def _of(self, path: str) -> Iterator[tuple[str, object]]:
        (values, exempt), machinery = self._owners[path], private.module_machinery()
        return ((name, value) for name, value in values.items() if name not in machinery and name not in exempt)

    def _values(self) -> dict[str, object]:
        found = ((f"{path}.{name}", value) for path in self._owners for name, value in self._of(path))
        return {path: value for path, value in found if snapshots.is_plain(value)}

    def _place(self, path: str) -> tuple[dict[str, Any], str]:
        owner, _, name = path.rpartition(".")
        return self._owners[owner][0] if owner in self._owners else {}, name

    def changes(self) -> Changes:
        return snapshots.changes_of(self._snapshots, self._values())

    def settle(self) -> Collection[str]:
        """Take the attributes as they are now for those that each turn starts from. Returns those that had changed."""
        changed = self.changes()
        for path in changed:
            holder, name = self._place(path)
            self._snapshots.pop(path, None)
            if name in holder and snapshots.is_plain(holder[name]):
                self._snapshots[path] = Snapshot(holder[name])
        return changed.keys()

    def as_it_is(self, path: str) -> Change:
        return snapshots.to_copy_of(*self._place(path))

    def apply(self, changes: Changes) -> None:
        for path, change in changes.items():
            snapshots.apply(*self._place(path), change)

    def undo(self, changes: Changes) -> None:
        for path in changes:
            holder, name = self._place(path)
            if path in self._snapshots:
                holder[name] = self._snapshots[path].put_back()
            else:
                del holder[name]
