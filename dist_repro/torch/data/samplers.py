"""Recognises a dataset's split, and a sampler's order, without reading any sample.

A split is recognised through `Subset`, `ConcatDataset`, the rows of a `TensorDataset`, and a sampler's `indices` or
`weights`. A sampler knows its rank if it has the attributes `rank` and either `num_replicas` or `world_size`.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from dist_repro.data.reader import ROWS_COMPARED
from dist_repro.errors import ReproError
from dist_repro.objects import declared
from dist_repro.rng import dataset_generators
from dist_repro.torch.state.tensors import raw_bytes

_MAX_LAYERS = 32
_PIECE = 1 << 16
#: A sampler is taken for endless after so many indices, ten times its dataset's, and twice its own length.
_ENDLESS = 1_000_000
#: A list of so many indices would take 20 GB.
MAX_SAMPLER = 500_000_000


def digest(*values: object) -> str:
    """A short hash of indices or weights, the same whether they come as a list, an array or a tensor."""
    hasher = xxhash.xxh3_64()
    for value in values:
        if isinstance(value, bytes):
            hasher.update(value)
            continue
        value = value.tolist() if isinstance(value, (np.ndarray, torch.Tensor)) else value
        if isinstance(value, list):
            value = [item.tolist() if isinstance(item, (np.generic, torch.Tensor)) else item for item in value]
        text = repr(value)
        hasher.update(b"" if " at 0x" in text else text.encode())  # addresses differ between processes
    return hasher.hexdigest()


def _split_parts(dataset: object, depth: int = 0) -> Iterator[object]:
    if isinstance(dataset, Subset):
        yield dataset.indices
    elif isinstance(dataset, TensorDataset):
        stride = max(1, len(dataset) // ROWS_COMPARED)
        yield from (bytes(raw_bytes(t[::stride])) for t in dataset.tensors if t.layout == torch.strided)
    inner = dataset.datasets if isinstance(dataset, ConcatDataset) else getattr(dataset, "__dict__", {}).values()
    for part in inner:  # a Subset is often wrapped to give it a transform
        if isinstance(part, torch.utils.data.Dataset) and depth < 8:
            yield from _split_parts(part, depth + 1)


def _sampler_parts(sampler: object) -> Iterator[object]:
    for layer in _layers(sampler):
        for value in (layer, declared(layer, "indices"), declared(layer, "weights")):
            if isinstance(value, (list, tuple, range, np.ndarray, torch.Tensor)):
                yield value


def split_digest(dataset: object, sampler: object) -> str:
    shared_sampler = None if knows_ranks(sampler) else sampler
    return digest(*_split_parts(dataset), *_sampler_parts(shared_sampler))


def _layers(sampler: object) -> list[object]:
    """A sampler and those that it wraps, as BatchSampler does."""
    layers: list[object] = []
    while sampler is not None and not any(sampler is layer for layer in layers) and len(layers) < _MAX_LAYERS:
        layers.append(sampler)
        sampler = declared(sampler, "sampler")
    return layers


def knows_ranks(sampler: object) -> bool:
    """Whether it already gives only this rank's share, as DistributedSampler does."""
    return any(
        declared(layer, "rank") is not None and (declared(layer, "num_replicas") or declared(layer, "world_size"))
        for layer in _layers(sampler)
    )


def set_epoch(sampler: object, epoch: int) -> None:
    for layer in _layers(sampler):
        if method := declared(layer, "set_epoch"):
            method(epoch)


def pack(order: list[Any]) -> object:
    """An order as a checkpoint can hold it. None if its indices are not numbers."""
    if order and isinstance(order[0], list):
        flat = pack([index for batch in order for index in batch])
        return None if flat is None else (flat, np.array(list(map(len, order)), np.int64))
    return np.array(order, np.int64) if all(isinstance(index, (int, np.integer)) for index in order) else None


def unpack(packed: Any) -> list[object]:
    if isinstance(packed, tuple):
        flat, lengths = packed
        return [batch.tolist() for batch in np.split(flat, np.cumsum(lengths)[:-1])]
    return list(packed.tolist())


class Order(list[Any]):
    """A sampler's order for an epoch. Of one that never ends it is the beginning, and `rest` follows."""

    rest: Iterator[Any] | None = None


def _pieces(sampler: Any, stream: bytes, sizes: Iterable[int], *, batches: bool) -> Iterator[list[Any]]:
    """Draw from a stream, piece by piece, and leave no trace in any generator."""
    generators, items = dataset_generators.find(sampler=sampler), None
    paused = dataset_generators.preserved(generators)
    for size in sizes:
        with dataset_generators.preserved(generators):
            if items is None:
                dataset_generators.rekey(generators, stream)
                items = itertools.chain(sampler)
            else:
                paused.__exit__()
            piece = itertools.islice(items, size)
            drawn = [list(batch) for batch in piece] if batches else list(piece)
            paused.__enter__()
        yield drawn
        if len(drawn) < size:
            return


def draw(sampler: Any, stream: bytes, dataset: object, *, batches: bool) -> Order:
    """Read a sampler to its end. One that goes on far beyond its length is endless, and is read as needed."""
    # An iterator with an `__iter__` of its own, as Lhotse's samplers are, starts again there.
    if isinstance(sampler, Iterator) and not inspect.isfunction(getattr(type(sampler), "__iter__", None)):
        raise ReproError(
            "The sampler is an iterator, which can be read only once. Pass a list, or an object with __iter__."
        )
    size, order = _length(sampler), Order()
    if size is not None and size > MAX_SAMPLER:  # such a length only says that it never ends
        size = 0
    most = max(_ENDLESS, 10 * (_length(dataset) or 0))
    pieces = _pieces(sampler, stream, itertools.repeat(_PIECE >> 6 if batches else _PIECE), batches=batches)
    indices = 0
    for piece in pieces:
        order += piece
        indices += sum(map(len, piece)) if batches else len(piece)
        if indices > most and len(order) > 2 * (size or 0):
            order.rest = itertools.chain.from_iterable(pieces)
            break
    return order


def _length(sampler: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # a BatchSampler has a __len__ even if its sampler has none
        return len(sampler)
    return None
