"""Signatures of values, to tell within one process whether they have changed."""

from __future__ import annotations

import itertools
import math
import pickle
import types
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Callable, NamedTuple, Optional

import numpy as np
import xxhash

from dist_repro import objects
from dist_repro.checkpoint import classes, leaves, packing, tensor_fields
from dist_repro.checkpoint.packing import items_of
from dist_repro.frameworks import is_instance
from dist_repro.rng import global_generators
from dist_repro.state.inspection import INSPECTORS
from dist_repro.trace import fingerprints

SCALARS = packing.SCALARS
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
#: The bytes of a value that is cheap to store.
SMALL = 1 << 16
#: `measure` gives up on more bytes or items than these.
MAX_BYTES = 64 << 20
MAX_ITEMS = 100_000
_SAMPLE = 32

#: Gives the name that an object goes by, if it has one.
Namer = Callable[[object], Optional[str]]


class Effort(NamedTuple):
    """How closely to look."""

    #: Of a larger tensor, its own count of its changes and a sample are enough.
    most_bytes: float = math.inf
    #: Whether a larger array or container is sampled too, so that a change may be missed.
    is_glance: bool = False
    #: If not, a tensor on a device goes by its count of changes, which misses those of a CUDA graph.
    reads_devices: bool = True


EXACT = Effort()


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return True
    return any(inspector.is_tensor(value) for inspector in INSPECTORS.active())


def is_number(value: object) -> bool:
    return type(value) in (int, float) or isinstance(value, (np.integer, np.floating))


def detached(array: Any) -> Any:
    is_trainable = getattr(array, "requires_grad", False) or is_instance(array, "torch.nn", "Parameter")
    return array.detach() if is_trainable else array


def array_bytes(array: Any) -> int:
    with suppress(RuntimeError):  # a sparse tensor has no such count
        return int(array.nbytes)
    return 0


def _of_array(array: Any, effort: Effort) -> object:
    is_numpy, is_large = isinstance(array, np.ndarray), array_bytes(array) > effort.most_bytes
    form = array.dtype.str if is_numpy else str(array.dtype), tuple(array.shape)
    if is_numpy and not array.flags.writeable and is_large:
        return form
    is_remote = not is_numpy and not effort.reads_devices and not array.is_cpu
    if not (is_numpy or is_remote) and "sparse" in str(array.layout):
        entries = array.detach().to_sparse_coo().coalesce()
        return form, fingerprints.of([entries.indices(), entries.values()]).result()
    if not (is_large or is_remote):
        return form, fingerprints.of_array(array) if is_numpy else fingerprints.of(array).result()
    version = next(filter(None, (one.version(array) for one in INSPECTORS.active())), None)
    if is_remote:
        return form, version
    if version or effort.is_glance:
        array = detached(array)[tuple(slice(None, None, size // 16 + 1) for size in array.shape)]
    return form, version, fingerprints.of(array).result()


def _contents(value: Any, effort: Effort) -> object:
    """What an array, a container or a leaf holds, as built-in containers. None for any other object."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return [value.shape, _sampled(list(value.flat), effort)]
    if leaves.is_array(value):
        return _of_array(value, effort)
    if isinstance(value, np.ndarray) and not isinstance(value, np.memmap):  # such as a masked array
        return [np.asarray(value), objects.attributes_of(value)]
    if isinstance(value, np.generic):
        return value.tobytes()
    if isinstance(value, CONTAINERS) and not leaves.leaf_of(value):
        return _sampled(value, effort)
    if kind := global_generators.kind_of(value):
        return [kind.get(value)]
    if (leaf := leaves.leaf_of(value)) is None:
        return None
    return id(value) if effort.is_glance and leaf.write and not leaf.is_captured else [leaf.take_apart(value)]


def _sampled(container: Any, effort: Effort) -> object:
    base = classes.base_of(type(container)) or next(one for one in CONTAINERS if isinstance(container, one))
    size = base.__len__(container)
    items = itertools.chain.from_iterable(items_of(container)) if issubclass(base, dict) else base.__iter__(container)
    if not effort.is_glance or size <= _SAMPLE:
        return container if type(container) in (dict, list, tuple) else list(items)
    if 8 * size > effort.most_bytes:
        spaced = container[:: size // _SAMPLE] if type(container) in (list, tuple) else items
        return [size, *itertools.islice(spaced, _SAMPLE)]
    found = list(items)
    return [hash(tuple(map(id, found))), *found[:: size // _SAMPLE | 1]]


class _Signer(pickle.Pickler):
    """Python's pickler is its quickest walk over containers. Here it only feeds a hash, and runs no object's code."""

    def __init__(self, write: Callable[[bytes], None], root: object, name_of: Namer, effort: Effort) -> None:
        super().__init__(types.SimpleNamespace(write=write), 5)
        self._root, self._name_of, self._effort = root, name_of, effort

    def reducer_override(self, value: object) -> Any:
        return NotImplemented if value is tuple else (tuple, (), self._describe(value))

    def _describe(self, value: object) -> object:
        if value is not self._root and (name := self._name_of(value)) is not None:
            return name
        cls, contents = type(value), _contents(value, self._effort)
        has_fields = classes.can_build(cls) and not isinstance(value, classes.CODE)
        if contents is None and not has_fields:
            return id(value)
        if has_fields:
            return id(cls), contents, objects.followed_attributes(value)
        return id(cls), contents, None if value is self._root else tensor_fields.added(value)


def sign(value: object, effort: Effort = EXACT, name_of: Namer = lambda _: None) -> object:
    """A value that changes when this one does, or anything in it. An object that has a name counts only by that."""
    digest = xxhash.xxh3_64()
    try:
        whole = _sampled(value, effort) if type(value) in (dict, list, tuple, set, frozenset) else value
        _Signer(digest.update, value, name_of, effort).dump(whole)
    except RecursionError:
        return object()  # so it counts as changed
    return digest.intdigest()


def holds_any(value: object, ids: Collection[int], name_of: Namer) -> bool:
    """Whether one of these objects is somewhere in the value, and not only by way of one that has a name."""
    signer = _Signer(lambda _: None, value, name_of, Effort(0))
    try:
        signer.dump(value)
    except RecursionError:
        return True
    return not signer.memo.copy().keys().isdisjoint(ids)


def measure(value: object) -> int | None:
    """A value's bytes in arrays and texts. None if it is very large."""
    size, items, stack = 0, 0, [value]
    while stack and size <= MAX_BYTES and items <= MAX_ITEMS:
        value = stack.pop()
        if isinstance(value, CONTAINERS):
            items += len(value)
            if items <= MAX_ITEMS:
                stack += value.values() if isinstance(value, dict) else value
        elif isinstance(value, (str, bytes)):
            size += len(value)
        elif type(value) not in SCALARS and is_array(value):
            size += array_bytes(value)
    return size if size <= MAX_BYTES and items <= MAX_ITEMS else None


def is_within(value: object, most_bytes: int) -> bool:
    return (size := measure(value)) is not None and size <= most_bytes
