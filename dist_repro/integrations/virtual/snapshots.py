"""Remembers a plain value, finds how a turn has changed it, and puts it back in place.

This runs in every turn, so it goes by identities and by tensors' counts of changes. It reads no tensor.
"""

from __future__ import annotations

import copy
import operator
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from dist_repro.rng import global_generators
from dist_repro.state import signatures
from dist_repro.torch import private
from dist_repro.trace import fingerprints

#: The items of a longer container are taken to be replaced, and never changed in place. So is a larger array.
_LONG, _LARGE = 64, 16 << 20

SET, FILL, EXTEND, KEYS, DELETE, STATE = "set", "fill", "extend", "keys", "delete", "state"


class Change(NamedTuple):
    kind: str
    value: Any = None

    def only_adds(self) -> bool:
        """Whether it only appends to lists, so that several such changes can be made one after the other."""
        return self.kind == EXTEND or (self.kind == KEYS and all(one.only_adds() for one in self.value.values()))


def _is_array(value: object) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray))


def is_plain(value: object) -> bool:
    if type(value) in signatures.SCALARS or isinstance(value, (*signatures.CONTAINERS, np.generic)):
        return True
    return _is_array(value) or global_generators.kind_of(value) is not None


def cloned(value: Any) -> Any:
    if _is_array(value):
        if signatures.array_bytes(value) > _LARGE:
            return value
        return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()
    if not isinstance(value, (dict, list, deque, set)):
        return (
            value if type(value) in signatures.SCALARS or not global_generators.kind_of(value) else copy.deepcopy(value)
        )
    result: Any = copy.copy(value)
    if len(value) <= _LONG and not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = cloned(item)
    return result


def _mark(value: Any) -> object:
    """What changes when an array, a set or a generator is changed in place."""
    if isinstance(value, torch.Tensor):
        return None if value.is_inference() else private.version(value)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes <= _LARGE else None
    if type(value) not in signatures.SCALARS and (kind := global_generators.kind_of(value)):
        return fingerprints.of(kind.get(value)).result()
    return frozenset(value) if isinstance(value, set) else None


def _fill(target: Any, value: Any) -> None:
    if kind := global_generators.kind_of(target):
        kind.set(target, kind.get(value))
    elif _is_array(target):
        signatures.detached(target)[...] = value
    else:
        target.clear()
        target.update(value) if isinstance(target, (dict, set)) else target.extend(value)


class Snapshot:
    def __init__(self, value: Any, *, is_deep: bool = True) -> None:
        """Without `is_deep`, only the value's identity counts."""
        self.value = value
        self._mark = _mark(value) if is_deep else None
        self._copy: Any = None if self._mark is None else cloned(value)
        self._parts: dict[object, Snapshot] | None = None
        if is_deep and isinstance(value, (dict, list, deque)):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            if len(value) <= _LONG:
                self._parts = {key: Snapshot(item) for key, item in pairs}
            else:
                self._copy = copy.copy(value)

    def change(self, now: Any) -> Change | None:
        then = self.value
        if now is not then:
            is_equal = type(now) is type(then) and type(now) in signatures.SCALARS and repr(now) == repr(then)
            return None if is_equal else Change(SET, cloned(now))
        if self._mark is not None:
            return None if _mark(now) == self._mark else Change(FILL, cloned(now))
        if self._parts is None and self._copy is None:
            return None
        if isinstance(now, dict):
            return self._change_of_dict(now)
        items, count = list(now), len(self._copy if self._parts is None else self._parts)
        if self._parts is None:
            is_kept = all(map(operator.is_, self._copy, items))
        else:
            is_kept = not any(part.change(item) for part, item in zip(self._parts.values(), items))
        if not is_kept or len(items) < count:
            return Change(FILL, cloned(now))
        return Change(EXTEND, cloned(items[count:])) if len(items) > count else None

    def _change_of_dict(self, now: dict[object, object]) -> Change | None:
        if self._parts is None:
            is_same = len(now) == len(self._copy) and all(map(operator.is_, now.values(), self._copy.values()))
            return None if is_same else Change(FILL, cloned(now))
        changes = changes_of(self._parts, now)
        return Change(KEYS, changes) if changes else None

    def put_back(self) -> Any:
        """Give the value its old contents, and return it."""
        value = self.value
        if self._parts is not None:
            items = {key: part.put_back() for key, part in self._parts.items()}
            _fill(value, items if isinstance(value, dict) else items.values())
        elif self._copy is not None and self._copy is not value and self.change(value):
            _fill(value, self._copy)
            self._mark = _mark(value)
        return value


def changes_of(then: dict[Any, Snapshot], now: dict[Any, Any]) -> dict[Any, Change]:
    found = {key: Change(DELETE) for key in then if key not in now}
    for key, value in now.items():
        if key not in then:
            found[key] = Change(EXTEND if type(value) is list else SET, cloned(value))
        elif change := then[key].change(value):
            found[key] = change
    return found


def to_copy_of(holder: dict[Any, Any], key: object) -> Change:
    """The change that would make an item what it is now, in a form that a checkpoint can hold."""
    if key not in holder:
        return Change(DELETE)
    generator = global_generators.kind_of(holder[key])
    return Change(STATE, generator.pack(generator.get(holder[key]))) if generator else Change(SET, cloned(holder[key]))


def apply(holder: dict[Any, Any], key: object, change: Change) -> None:
    kind, value = change
    if kind == DELETE:
        holder.pop(key, None)
    elif kind == SET:
        holder[key] = cloned(value)
    elif kind == FILL:
        _fill(holder[key], cloned(value))
    elif kind == STATE and (generator := global_generators.kind_of(holder[key])):
        generator.set(holder[key], generator.unpack(value))
    elif kind == EXTEND:
        holder.setdefault(key, []).extend(cloned(value))
    else:
        for inner, one in value.items():
            apply(holder[key], inner, one)
