"""Gives each virtual rank its own attributes and variables, although a process has only one of each object.

Between turns the objects hold rank 0's contents, on every process. Another rank's are written into them for its turn,
and taken out again as that ends.
"""

from __future__ import annotations

import pickle
from collections.abc import Collection, Iterable, Mapping
from typing import Callable, TypedDict

import torch

from dist_repro.checkpoint import classes
from dist_repro.checkpoint.encoding import can_store
from dist_repro.checkpoint.packing import NotPacked, Packer, Table
from dist_repro.checkpoint.unpacking import Missing, unpack
from dist_repro.errors import ReproError
from dist_repro.integrations.trainer_state import Part
from dist_repro.integrations.virtual import cells
from dist_repro.integrations.virtual.exchange import packed
from dist_repro.integrations.virtual.reach import Contents, Place, Reach
from dist_repro.state.signatures import SCALARS
from dist_repro.state.sorts import Sort

#: What a change does. Only lists are appended to, so several such changes can be made one after the other.
_SETS, _DELETES, _ADDS, _APPENDS = "sets", "deletes", "adds", "appends"


class Changes(TypedDict):
    """Contents in a form that another process, or a checkpoint, can take."""

    tables: list[Table]
    #: For each change, the object's name, the key in it, what it does, and its value's number in the tables.
    places: list[tuple[str, str, str, int]]


def only_appends(changes: Changes) -> bool:
    return all(action == _APPENDS for _, _, action, _ in changes["places"])


def name_of(place: Place) -> str:
    cell, key = place
    return f"{cell.path or ''}.{key}".removesuffix(".")


def _add(packer: Packer, value: object, place: Place) -> int:
    try:
        return packer.add(value, place[1])
    except NotPacked as error:
        raise ReproError(
            f"A step has put a {error} into {name_of(place)}, and virtual ranks cannot each have a copy of that. Make "
            "it before training. If it does not steer training, list its attribute in `dist_repro_exempt`."
        ) from None


class SharedAttributes:
    def __init__(self, model: torch.nn.Module, parts: Mapping[str, Part], ranks: Collection[int] = ()) -> None:
        self._reach = Reach(model, parts)
        #: For each of this process's ranks but 0, where it differs from that one.
        self._own: dict[int, Contents] = {rank: {} for rank in ranks if rank}
        self._is_stale = False

    def _changed(self) -> list[Place]:
        return [(cell, key) for cell in self._reach.cells.values() for key in cell.changed()]

    def _remember(self, changed: Iterable[Place]) -> None:
        for cell in {cell for cell, _ in changed}:
            cell.remember()
            self._is_stale = True
        if self._is_stale:
            self._reach.find(self._own.values())
            found = set(self._reach.cells.values())
            self._own = {rank: {at: own[at] for at in own if at[0] in found} for rank, own in self._own.items()}
        self._is_stale = False

    def settle(self) -> None:
        """What code between steps has done to an object, it has done for all ranks."""
        changed = self._changed()
        for first in changed:
            place: Place | None = first
            while place is not None:
                for own in self._own.values():
                    own.pop(place, None)
                place = place[0].above
        self._remember(changed)

    # Turns

    def begin_turn(self, rank: int) -> None:
        for (cell, key), contents in self._own.get(rank, {}).items():
            cell.write(key, contents)

    def end_turn(self, rank: int) -> Contents:
        """Put rank 0's contents back, and return this rank's. A file or a function stays for all ranks."""
        found = {place: place[0].read(place[1]) for place in [*self._own.get(rank, ()), *self._changed()]}
        for (cell, key), contents in list(found.items()):
            if key and self._is_the_launchs(contents):
                del found[cell, key]
            else:
                cell.put_back(key)
        return found

    def _is_the_launchs(self, value: object) -> bool:
        sort = self._reach.sorter.sort(value)
        is_local = sort is Sort.CODE and "<locals>" in classes.code_name(value)[1]
        is_new = id(value) not in self._reach.known and value is not ...
        return is_new and (is_local or sort in (Sort.LAUNCH, Sort.FILE, Sort.MEMOIZED))

    def keep(self, rank: int, contents: Contents) -> None:
        """Take these for a rank's own. What is new is copied, since it may share memory with a gradient."""
        if rank not in self._own:
            return
        known, new = self._reach.known, {}
        packer = Packer(can_store, lambda value: str(id(value)) if id(value) in known else None)
        for place, now in contents.items():
            cell, key = place
            old = {id(one) for _, one in cell.objects_in(self._own[rank].get(place, cell.held(key)))}
            for index, one in cell.objects_in(now):
                if type(one) not in SCALARS and one is not ... and id(one) not in old:
                    new[place, index] = _add(packer, one, place)
        copies = unpack(pickle.loads(packed(packer.tables)), lambda name: known[int(name)]) if new else []
        for (place, index), number in new.items():
            if place[1]:
                contents[place] = copies[number]
            else:
                contents[place][index] = copies[number]
        self._own[rank] = contents
        self._is_stale |= bool(new)

    # Between processes

    def to_changes(self, contents: Contents) -> Changes:
        names = self._reach.names
        packer, places = Packer(can_store, lambda value: names.get(id(value))), []
        for (cell, key), value in contents.items():
            action = _DELETES if value is ... else _SETS
            if isinstance(cell, cells.Items) and (added := cell.added_in(value)) is not None:
                only_lists = isinstance(added, list) or all(type(one) is list for one in added.values())
                action, value = _APPENDS if only_lists else _ADDS, added
            if cell.path is not None:
                places.append((cell.path, key, action, _add(packer, None if value is ... else value, (cell, key))))
        return Changes(tables=packer.tables, places=places)

    def _write(self, changes: Changes, before_each: Callable[[Place], object]) -> None:
        """An object that this process lacks, such as a callback of the first one, is passed over."""
        reach = self._reach
        try:
            values = unpack(changes["tables"], reach.named.get)
        except Missing as error:
            raise ReproError(f"A virtual rank's attributes cannot be rebuilt on this process: {error}.") from None
        for path, key, action, number in changes["places"]:
            if cell := reach.cells.get(id(reach.named.get(path, ...))):
                before_each((cell, key))
                if isinstance(cell, cells.Items) and action in (_ADDS, _APPENDS):
                    cell.add(values[number])
                else:
                    cell.write(key, ... if action == _DELETES else values[number])

    def apply(self, every: Iterable[Changes], is_common: Callable[[Place], bool] = lambda _: True) -> None:
        """Make changes to rank 0's contents. Unless they are common to all ranks, the others keep what they have."""
        written: list[Place] = []

        def note(place: Place) -> None:
            written.append(place)
            for own in () if is_common(place) else self._own.values():
                own.setdefault(place, place[0].held(place[1]))

        for changes in every:
            self._write(changes, note)
        self._remember(written)

    def export(self, rank: int) -> Changes:
        """A rank's own contents. The objects that only it reaches are packed as they are in its turn."""
        own = self._own.get(rank, {})
        self.begin_turn(rank)
        try:
            changes: Changes = pickle.loads(packed(self.to_changes({at: own[at] for at in sorted(own, key=name_of)})))
        finally:
            self.end_turn(rank)
        return changes

    def load(self, rank: int, changes: Changes) -> None:
        if rank in self._own:
            self._own[rank] = {}
            self._write(changes, self._own[rank].setdefault)
            self._own[rank], self._is_stale = self.end_turn(rank), True
            self._remember(())
