"""Names the objects that `state` holds, so that a variable which stands for one is saved as that name."""

from __future__ import annotations

import functools
from collections import deque
from contextlib import suppress
from typing import Any

from dist_repro.checkpoint import leaves
from dist_repro.state import signatures
from dist_repro.state.attributes import Attributes, Boundary
from dist_repro.state.registry import Registry, path
from dist_repro.state.sorts import Sort

#: The items of a longer dict get no names.
_MAX_ITEMS = 256
_BUILT = (Sort.ARRAY, Sort.CONTAINER, Sort.LEAF, Sort.OBJECT, Sort.STATEFUL)
_LARGE = 1 << 20
_DETACHED = ", detached"


class Known:
    """The objects that `state` holds, each under a name that is the same in every launch."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.objects: dict[str, Any] = {}
        for name, entry in registry.all_entries().items():
            parts = registry.loaders[name].reader.user_objects() if name in registry.loaders else {}
            covered = {f" part {index}": part for index, part in enumerate(entry.covered())}
            items = entry.target.items() if entry.kind == "dict" and len(entry.target) <= _MAX_ITEMS else ()
            held = {
                f"[{key!r}]": item
                for key, item in items
                if isinstance(item, (dict, list, deque)) or signatures.is_array(item)
            }
            for place, part in {"": entry.given, " inside": entry.target, **parts, **covered, **held}.items():
                self.objects[path(name) + place] = part
        followed = [(name, entry) for name, entry in registry.all_entries().items() if name not in registry.loaders]
        self._attributes = {path(name): entry.attributes for name, entry in followed if entry.attributes}
        self._heaps = [(prefix, attributes.heap) for prefix, attributes in self._attributes.items()]
        for prefix, heap in self._heaps:
            self.objects |= {prefix + name: part for name, part in heap.optimizer_parts().items()}
        self.trained = {id(entry.given) for entry in registry.entries.values() if entry.is_saved_by_user()}
        self._names = {id(part): name for name, part in reversed(self.objects.items())}

    @functools.cached_property
    def _by_memory(self) -> dict[object, str]:
        found = {}
        for name, entry in self._registry.entries.items():
            tensors: Any = entry.fingerprinted() if entry.covered() else None
            for index, tensor in enumerate(tensors or ()):
                self.objects[f"{path(name)} weight {index}"] = tensor
                found[_memory(tensor)] = f"{path(name)} weight {index}"
        return found

    @functools.cached_property
    def _in_attributes(self) -> dict[int, tuple[str, Attributes]]:
        """What training has made and put into an attribute of an entry. A resume builds it once, for the entry."""
        found = {}
        for prefix, attributes in self._attributes.items():
            for place, value in attributes.new_objects().items():
                self.objects[prefix + place] = value
                if not getattr(value, "requires_grad", False) and not isinstance(value, tuple):
                    found[id(value)] = prefix + place, attributes
        return found

    def name_of(self, value: object, sort: Sort | None) -> str | None:
        for prefix, heap in self._heaps if sort in (Sort.ARRAY, Sort.CONTAINER) else ():
            name = heap.name_of(value)  # what is large is saved once, by its entry
            if name is not None and (
                name in heap.whole or (sort is Sort.ARRAY and signatures.array_bytes(value) > _LARGE)
            ):
                return prefix + name
        if sort in _BUILT and id(value) in self._in_attributes and id(value) not in self._names:
            place, attributes = self._in_attributes.pop(id(value))
            self._names.update({id(value): place} if attributes.can_save(value) else {})
        if sort in (Sort.ARRAY, Sort.LEAF) and id(value) not in self._names:
            name = self._by_memory.get(_memory(value))
            return name and (name if getattr(value, "requires_grad", False) else name + _DETACHED)
        return self._names.get(id(value))

    @functools.cached_property
    def _arrays(self) -> dict[int, tuple[str, object]]:
        _ = self._by_memory  # it adds the weights
        found = [(name, one) for name, one in self.objects.items() if leaves.is_array(one)]
        for prefix, heap in self._heaps:
            found += [(prefix + name, array) for array in heap.arrays() if (name := heap.name_of(array))]
        return {id(array): (name, array) for name, array in found}

    def arrays(self) -> list[object]:
        """Those that a resume puts back or leaves as they are."""
        return [array for _, array in self._arrays.values()]

    def name_of_array(self, array: object) -> str | None:
        return self._arrays[id(array)][0] if id(array) in self._arrays else None

    def named(self, name: str) -> Any:
        whole = name.removesuffix(_DETACHED)
        if whole not in self.objects:
            _ = self._by_memory, self._in_attributes  # they add their objects
        large = (heap.get(whole.removeprefix(prefix)) for prefix, heap in self._heaps if whole.startswith(prefix))
        found = self.objects[whole] if whole in self.objects else next(large, None)
        return signatures.detached(found) if whole != name else found

    def boundary(self) -> Boundary:
        return Boundary(set(self._names), set(), dict(self.objects))


def _memory(tensor: Any) -> object:
    with suppress(AttributeError, RuntimeError):
        if address := tensor.data_ptr():
            return address, tensor.shape, tensor.stride()
    return id(tensor)
