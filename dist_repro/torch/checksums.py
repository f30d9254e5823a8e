"""Checksums that a GPU computes itself. Integer sums wrap around and have no order, so any kernel gives the same."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from dist_repro.torch import devices, foreach

#: For the trace, a tensor's 64-bit words are added up in this many columns. A change that cancels in each is missed.
COLUMNS = 256
#: Smaller tensors are copied into one buffer and summed together, each padded to whole blocks.
LARGE, BUFFER, _BLOCK = 4 << 20, 16 << 20, 32 << 10
#: A signature has two sums for each row of so many 32-bit words, and is computed so many rows at a time.
_ROW, _ROWS = 4096, 1024

_Layout = tuple[tuple[torch.dtype, torch.Size], ...]


def _words(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Its bytes, with zeros after them up to a whole word."""
    flat, size = tensor.resolve_conj().resolve_neg().contiguous().view(-1), dtype.itemsize
    if len(flat) == 1:  # it counts as contiguous whatever its stride, but then cannot be viewed
        flat = flat.as_strided((1,), (1,))
    if flat.nbytes % size or flat.storage_offset() * flat.element_size() % size:
        data = flat.view(torch.uint8)
        flat = torch.cat([data, data.new_zeros(-len(data) % size)])
    return flat.view(dtype)


def _width(size: int) -> int:
    return math.gcd(-(-size // 8), COLUMNS)


def column_sums(tensor: torch.Tensor) -> torch.Tensor:
    """In fewer columns if its length is no multiple of their number."""
    return _words(tensor, torch.int64).view(-1, _width(tensor.nbytes)).sum(0)


def digest(sums: NDArray[np.int64], size: int) -> bytes:
    """Of a tensor of so many bytes, from its column sums. It does not depend on how they were computed."""
    width = _width(size)
    return xxhash.xxh3_64_digest((sums if len(sums) == width else sums.reshape(-1, width).sum(0)).data)


@functools.cache
def _buffer(device: torch.device, stream: torch.cuda.Stream | None) -> torch.Tensor:
    return torch.empty(BUFFER, dtype=torch.uint8, device=device)


class _Staging:
    """The places of some tensors in the buffer. Making them costs calls for each, so they are kept."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None, layout: _Layout) -> None:
        buffer, blocks, ends = _buffer(device, stream), 0, []
        self._places = []
        for dtype, shape in layout:
            size = shape.numel() * dtype.itemsize
            self._places.append(buffer[blocks * _BLOCK :][:size].view(dtype).view(shape))
            blocks += -(-size // _BLOCK)
            ends.append(blocks - 1)
        self._blocks = buffer[: blocks * _BLOCK].view(torch.int64).view(blocks, -1, COLUMNS)
        self._ends = torch.tensor(ends, device="cpu").to(device, non_blocking=True)

    def column_sums(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        self._blocks.zero_()
        foreach.copy(zip(self._places, tensors))
        running = self._blocks.sum(1).cumsum(0).index_select(0, self._ends)
        return torch.cat([running[:1], running.diff(dim=0)]).view(-1)


_staging = functools.lru_cache(256)(_Staging)


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    filling: dict[torch.device, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        if (size := tensor.nbytes) >= LARGE:
            yield [index]
            continue
        size += -size % _BLOCK
        batch, used = filling.get(tensor.device, ([], 0))
        if used + size > BUFFER:
            yield batch
            batch, used = [], 0
        batch.append(index)
        filling[tensor.device] = batch, used + size
    yield from (batch for batch, _ in filling.values())


def many_column_sums(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[list[int], torch.Tensor]]:
    """In batches: the places of some of these tensors, and their sums one after the other. None may be empty."""
    for batch in _batches(tensors):
        members = [tensors[index] for index in batch]
        device = members[0].device
        if len(batch) == 1:
            yield batch, column_sums(members[0])
        else:
            layout = tuple((tensor.dtype, tensor.shape) for tensor in members)
            yield batch, _staging(device, devices.current_stream(device), layout).column_sums(members)


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    factors = np.random.PCG64(0).random_raw(2 * _ROW).view(np.int64)
    return torch.from_numpy(factors).view(2, _ROW).to(device)


def signature(tensor: torch.Tensor) -> str:
    """Equal only for equal bytes, so that a save can trust it. About a thousandth of them reach the host.

    Each 32-bit word is multiplied by a random 64-bit factor for its place. Two rows that differ then have the same sum
    with a chance of at most 2**-33, and there are two such sums.
    """
    words = _words(tensor, torch.int32)
    rows, rest = words.tensor_split([len(words) - len(words) % _ROW])
    pieces = [piece for piece in (*rows.view(-1, _ROW).split(_ROWS), rest[None]) if piece.numel()]
    sums = [(piece * factors[: piece.shape[1]]).sum(1) for piece in pieces for factors in _factors(tensor.device)]
    return xxhash.xxh3_128_hexdigest(torch.cat(sums).cpu().numpy().data, tensor.nbytes)
