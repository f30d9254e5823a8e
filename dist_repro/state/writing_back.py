"""Writes the changes that `state/attributes.py` has found into the objects of a resumed script."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from dist_repro import objects
from dist_repro.checkpoint import classes, leaves, views
from dist_repro.checkpoint.unpacking import Missing, unpack
from dist_repro.data.reader import ResumableLoader
from dist_repro.process import secrets
from dist_repro.rng import global_generators
from dist_repro.state import aliases, iterators, memoized, open_files, signatures
from dist_repro.state.heap import CONTENTS, Heap
from dist_repro.state.inspection import INSPECTORS
from dist_repro.state.sorts import Sort, cells_of

#: By path, each value, and whether it is written into the object that is there. Two keys are no paths.
Values = dict[str, tuple[Any, bool]]
#: Its value has the `tables` of all packed values, and for each of their `paths` a number.
PACKED = "packed"
#: Its value lists the paths of deleted attributes.
DELETED = "deleted"
#: Before a tensor's name, it stands for the array in which the tensor lies, and its place there.
MEMORY_OF = "memory of "

#: Attributes that tell whether their owner has a good credential, such as `signed_in` and `expires_at`.
_ABOUT_A_SECRET = re.compile(r"sign|logg?(ed)?_?in|auth|connect|session|token|credential|expir|refresh|ready|initiali")


def without_packed(values: Values) -> Values:
    """The plain values alone. The others are still listed, but are left as they are."""
    return (
        {**values, PACKED: ({"tables": None, "paths": values[PACKED][0]["paths"]}, False)}
        if PACKED in values
        else values
    )


def covers(values: Values, path: str) -> bool:
    return path in values or (PACKED in values and path in values[PACKED][0]["paths"])


def write(heap: Heap, values: Values, *, uses_up: bool) -> list[str]:
    """Return a text for each change that has no place in these objects."""
    changes, missing = {path: pair for path, pair in values.items() if path not in (PACKED, DELETED)}, []
    if PACKED in values and values[PACKED][0]["tables"]:
        try:
            unpacked = unpack(values[PACKED][0]["tables"], heap.get_anywhere)
        except Missing as error:
            missing.append(f" cannot have its changed attributes back, since {error}")
        else:
            changes |= {path: (unpacked[n], path.endswith(CONTENTS)) for path, n in values[PACKED][0]["paths"].items()}
    if secrets.holds_withheld(values):
        changes = dict(_with_own_secrets(heap, changes))

    def turn(path: str) -> int:
        """Running an iterator on may change the rest. A tensor must have its shape before it gets its gradient."""
        sort = heap.sorter.sort(heap.get(path.removesuffix(CONTENTS))) if path.endswith(CONTENTS) else None
        return 0 if sort is Sort.ITERATOR else 2 if path.endswith(".grad") or path.startswith(MEMORY_OF) else 1

    for path in sorted(changes, key=turn):
        value, in_place = changes[path]
        if path.startswith(MEMORY_OF):
            is_moved = views.move(heap.get_anywhere(path.removeprefix(MEMORY_OF)), *value)
            missing += [] if is_moved else [f" held the {path}, which does not fit there now"]
            continue
        name = path.removesuffix(CONTENTS)
        target = heap.get(name)
        kind = global_generators.kind_of(target) if path in values else None
        is_state = kind and type(value) is type(kind.pack(kind.get(target)))  # format 2 has this for a replaced one too
        is_written = (in_place or is_state) and target is not None and write_into(heap, target, value, uses_up=uses_up)
        is_replaceable = name == path or signatures.is_array(value)
        if not is_written and not (is_replaceable and assign(heap, name, value)):
            missing.append(f"{name} had changed, and cannot be put back")
    return missing


def write_into(heap: Heap, target: Any, value: Any, *, uses_up: bool = False) -> bool:
    """Give an object the saved contents, and return whether they fit. An item that is `...` stays as it is."""
    sort = heap.sorter.sort(target)
    if kind := global_generators.kind_of(target):
        kind.set(target, kind.unpack(value))
    elif sort is Sort.ITERATOR:
        return iterators.run_on(target, *value)
    elif sort is Sort.MEMOIZED:
        return not list(memoized.restore(target, value))
    elif sort is Sort.FILE:
        return open_files.move(target, open_files.Position(*value))
    elif sort is Sort.ARRAY:
        plain = np.asarray(target) if isinstance(target, np.ndarray) else signatures.detached(target)
        if aliases.written_into(plain, signatures.detached(value), uses_up=uses_up) is not plain:
            if not hasattr(target, "detach"):
                return False
            target.data = value  # it has been resized
    elif (leaf := leaves.leaf_of(target)) and leaf.write and leaves.leaf_of(value) is leaf:
        try:
            leaf.write(target, value)
        except Missing:
            return False
    elif isinstance(target, dict) and isinstance(value, dict):
        kept = {key: target.get(key, ...) if item is ... else item for key, item in value.items()}
        aliases.refill(target, {key: item for key, item in kept.items() if item is not ...})
    elif isinstance(target, aliases.REFILLABLE) and not isinstance(target, dict):
        own = dict(enumerate(target)) if id(...) in map(id, value) else None
        filled = value if own is None else [own.get(n, ...) if item is ... else item for n, item in enumerate(value)]
        aliases.refill(target, filled if own is None else [item for item in filled if item is not ...])
    else:
        return False
    return True


def _locate(heap: Heap, path: str) -> tuple[Any, str]:
    """The owner of the attribute at a path, and its name there. A parameter's attributes count as its module's."""
    above, _, field = path.rpartition(".")
    if (owner := heap.get(above)) is None and "." in above:
        above, _, parameter = above.rpartition(".")
        is_parameters = above in heap.first and f"{parameter}.requires_grad" in heap.first[above].fields
        return heap.get(above) if is_parameters else None, f"{parameter}.{field}"
    return owner, field


def value_at(heap: Heap, path: str) -> Any:
    owner, field = _locate(heap, path)
    return None if owner is None else heap.fields(owner).get(field)


def assign(heap: Heap, path: str, value: object) -> bool:
    """Set the attribute at a path, or delete it if the value is `...`. Returns whether its owner is there."""
    owner, field = _locate(heap, path)
    if owner is None:
        return False
    if isinstance(member := heap.get(path), enum.Enum) and type(value) is str:  # format 2 has its name
        value = type(member).__members__.get(value, value)
    set_field(owner, field, value)
    return True


def set_field(owner: Any, field: str, value: object) -> None:
    if not any(inspector.assign(owner, field, value) for inspector in INSPECTORS.active()):
        set_plain_field(owner, field, value)


def set_plain_field(owner: Any, field: str, value: object) -> None:
    if field in (cells := cells_of(owner)):
        cells[field].cell_contents = value
    elif field == "__class__" and classes.is_users(value):
        object.__setattr__(owner, field, value)
    elif isinstance(owner, ResumableLoader):
        setattr(owner, field, value)
    elif value is not ...:
        objects.set_attribute(owner, field, value)
    else:
        with suppress(AttributeError):
            object.__delattr__(owner, field)


def _with_own_secrets(heap: Heap, changes: Values) -> Iterator[tuple[str, tuple[Any, bool]]]:
    """Credentials belong to the launch. An object that has none yet is left to get them as it did the first time."""
    withheld = [path for path, (value, _) in changes.items() if secrets.holds_withheld(value)]
    owners = {path.rpartition(".")[0] for path in withheld}
    for path, (value, in_place) in changes.items():
        owner, _, name = path.rpartition(".")
        if path in withheld:
            present = value_at(heap, path.removesuffix(CONTENTS))
            if isinstance(value, signatures.CONTAINERS) and present:
                yield path, (secrets.filled_in(value, present), in_place)
        elif not (owner in owners and _ABOUT_A_SECRET.search(name) and (value is True or "expir" in name)):
            yield path, (value, in_place)
