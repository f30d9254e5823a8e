"""A cell remembers what one object holds, tells whether that has changed, and writes other contents into it.

It does not look into the objects that it holds. Those have cells of their own, so shared references stay as they are.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable

import numpy as np
import torch

from dist_repro.checkpoint import leaves
from dist_repro.checkpoint.packing import items_of
from dist_repro.rng import global_generators
from dist_repro.state import aliases, signatures
from dist_repro.torch import private

#: The key of all that an object holds, where that has no parts of its own.
WHOLE = ""


def _is_same(old: Any, new: Any) -> bool:
    """Equal constants count as one, since a resume builds them anew."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) is tuple:
        return len(old) == len(new) and _are_same(old, new)
    return type(old) in signatures.SCALARS and repr(old) == repr(new)


def _are_same(old: Iterable[object], new: Iterable[object]) -> bool:
    """As far as both go."""
    return all(map(operator.is_, old, new)) or all(map(_is_same, old, new))


class Cell:
    def __init__(self, value: Any) -> None:
        self.value = value
        #: Its name, or None if only some ranks reach it. And the place through which they all do.
        self.path: str | None = None
        self.above: tuple[Cell, str] | None = None
        self.remember()

    def remember(self) -> None:
        """Take the present contents for those that each turn starts from."""
        self._held = self.read(WHOLE)

    def held(self, key: str) -> Any:
        return self._held

    def changed(self) -> Iterable[str]:
        raise NotImplementedError

    def read(self, key: str) -> Any:
        raise NotImplementedError

    def write(self, key: str, contents: Any) -> None:
        raise NotImplementedError

    def put_back(self, key: str) -> None:
        self.write(key, self.held(key))

    def places(self) -> Iterable[str]:
        return [WHOLE]

    def objects_in(self, contents: Any) -> Iterable[tuple[object, object]]:
        """The places in some contents, each with the object that it refers to."""
        return ()


class Variables(Cell):
    """An object's attributes, or the variables of a module or a closure. `...` stands for one that is not set."""

    def __init__(
        self,
        value: object,
        view: Callable[[], Mapping[str, object]],
        assign: Callable[[str, object], None],
        follows: Callable[[str], bool],
    ) -> None:
        self._view, self._assign, self._follows = view, assign, follows
        super().__init__(value)

    def remember(self) -> None:
        self._held = dict(self._view())

    def held(self, key: str) -> Any:
        return self._held.get(key, ...)

    def changed(self) -> Iterator[str]:
        then, now = self._held, self._view()
        if len(then) != len(now) or not (_are_same(then, now) and _are_same(then.values(), now.values())):
            differing = (key for key in {**then, **now} if not _is_same(then.get(key, ...), now.get(key, ...)))
            yield from filter(self._follows, differing)

    def read(self, key: str) -> Any:
        return self._view().get(key, ...)

    def write(self, key: str, contents: Any) -> None:
        self._assign(key, contents)

    def places(self) -> Iterable[str]:
        return [key for key, item in self._held.items() if type(item) not in signatures.SCALARS and self._follows(key)]

    def objects_in(self, contents: Any) -> Iterable[tuple[object, object]]:
        return [(None, contents)]


class Items(Cell):
    """A dict, a list or a deque."""

    def read(self, key: str) -> Any:
        return dict(items_of(self.value)) if isinstance(self.value, dict) else list(self.value)

    def _begins_with(self, contents: Any) -> bool:
        then = self._held
        same_values = not isinstance(then, dict) or _are_same(then.values(), contents.values())
        return len(contents) >= len(then) and _are_same(then, contents) and same_values

    def changed(self) -> Iterable[str]:
        now = self.value if type(self.value) in (dict, list) else self.read(WHOLE)
        return () if len(now) == len(self._held) and self._begins_with(now) else [WHOLE]

    def write(self, key: str, contents: Any) -> None:
        aliases.refill(self.value, contents)

    def objects_in(self, contents: Any) -> Iterable[tuple[object, object]]:
        items = contents.values() if isinstance(contents, dict) else contents
        if signatures.SCALARS.issuperset(map(type, items)):
            return ()
        return contents.items() if isinstance(contents, dict) else enumerate(contents)

    def added_in(self, contents: Any) -> Any:
        """The items that other contents have after the remembered ones. None if they differ in more than that."""
        if not self._begins_with(contents):
            return None
        count = len(self._held)
        return dict(list(contents.items())[count:]) if isinstance(contents, dict) else contents[count:]

    def add(self, items: Any) -> None:
        """A list under a key that is there by now is extended, since several batches may each have begun it."""
        contents = self.read(WHOLE)
        if isinstance(contents, list):
            contents += items
        for key, item in items.items() if isinstance(items, dict) else ():
            if type(item) is list and type(contents.get(key)) is list:
                contents[key] += item
            else:
                contents[key] = item
        self.write(WHOLE, contents)


class Data(Cell):
    """An array, a generator, a set or a table, which is judged by its values."""

    def remember(self) -> None:
        super().remember()
        self._then = self._mark()

    def _mark(self) -> object:
        return signatures.sign(self.value)

    def changed(self) -> Iterable[str]:
        return () if self._mark() == self._then else [WHOLE]

    def read(self, key: str) -> Any:
        kind = global_generators.kind_of(self.value)
        return kind.pack(kind.get(self.value)) if kind else copy.copy(self.value)

    def write(self, key: str, contents: Any) -> None:
        if kind := global_generators.kind_of(self.value):
            kind.set(self.value, kind.unpack(contents))
        elif isinstance(self.value, np.ndarray):
            self.value[...] = contents
        elif (leaf := leaves.leaf_of(self.value)) and leaf.write:
            leaf.write(self.value, copy.deepcopy(contents))
        else:
            aliases.refill(self.value, contents)


class Tensor(Data):
    """Reading a device would hold the step up, so it goes by the tensor's count of changes where that is enough."""

    def __init__(self, value: torch.Tensor) -> None:
        self._by_value = value.is_inference()
        super().__init__(value)

    def go_by_values(self) -> None:
        if not self._by_value:
            self._by_value = True
            self._then = self._mark()

    def _mark(self) -> object:
        return super()._mark() if self._by_value else private.version(self.value)

    def read(self, key: str) -> Any:
        with torch.inference_mode(self.value.is_inference()):
            return self.value.detach().clone()

    def write(self, key: str, contents: Any) -> None:
        """Through `.data`, so that a graph which is kept does not count it as a change."""
        with torch.inference_mode(self.value.is_inference()):
            if self.value.shape == contents.shape and self.value.dtype == contents.dtype:
                self.value.data.copy_(contents)
            else:
                self.value.data = contents.clone()

    def put_back(self, key: str) -> None:
        super().put_back(key)
        self._then = self._mark()
