"""Recognises a dataset's split, and a sampler's order, without reading any sample."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from dist_repro.data.reader import ROWS_COMPARED
from dist_repro.errors import ReproError
from dist_repro.rng import dataset_generators
from dist_repro.torch.state.tensors import raw_bytes

#: A sampler's order is held in memory, so one that may never end is cut off.
MAX_UNSIZED_SAMPLER = 10_000_000
#: A list of so many indices takes 20 GB.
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
        for value in (layer, getattr(layer, "indices", None), getattr(layer, "weights", None)):
            if isinstance(value, (list, tuple, range, np.ndarray, torch.Tensor)):
                yield value


def split_digest(dataset: object, sampler: object) -> str:
    shared_sampler = None if knows_ranks(sampler) else sampler
    return digest(*_split_parts(dataset), *_sampler_parts(shared_sampler))


def _layers(sampler: object) -> list[object]:
    """A sampler and those that it wraps, as BatchSampler does."""
    layers: list[object] = []
    while sampler is not None and not any(sampler is layer for layer in layers):
        layers.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return layers


def knows_ranks(sampler: object) -> bool:
    """Whether it already gives only this rank's share, as DistributedSampler does."""
    return any(
        hasattr(layer, "rank") and (hasattr(layer, "num_replicas") or hasattr(layer, "world_size"))
        for layer in _layers(sampler)
    )


def set_epoch(sampler: object, epoch: int) -> None:
    for layer in _layers(sampler):
        if hasattr(layer, "set_epoch"):
            layer.set_epoch(epoch)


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


def draw(sampler: Any, stream: bytes, *, batches: bool) -> list[object]:
    """A sampler's whole order for an epoch, drawn from a stream and leaving no trace in any generator."""
    # An iterator with an `__iter__` of its own, as Lhotse's samplers are, starts again there.
    if isinstance(sampler, Iterator) and not inspect.isfunction(getattr(type(sampler), "__iter__", None)):
        raise ReproError(
            "The sampler is an iterator, which can be read only once. Pass a list, or an object with __iter__."
        )
    size = _length(sampler)
    if size is not None and size > MAX_SAMPLER:
        raise ReproError(
            f"The sampler gives {size:,} items, and an epoch's order is held in memory, up to {MAX_SAMPLER:,}. Make it "
            "shorter, as with num_samples=len(dataset), and loop over the loader for more: each epoch draws anew."
        )
    generators = dataset_generators.find(sampler=sampler)
    limit = None if size is not None else MAX_UNSIZED_SAMPLER + 1
    with dataset_generators.preserved(generators):
        dataset_generators.rekey(generators, stream)
        items = itertools.islice(sampler, limit)
        order = [list(batch) for batch in items] if batches else list(items)
    if len(order) == limit:
        raise ReproError(
            f"The sampler has no __len__ and gave more than {MAX_UNSIZED_SAMPLER:,} items. Make it end after "
            "one epoch, and loop over the loader for more."
        )
    return order


def _length(sampler: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # a BatchSampler has a __len__ even if its sampler has none
        return len(sampler)
    return None
