"""Array bytes, addressed by their hash, and the safetensors layout that holds them.

The layout is written here because the safetensors library can neither hash while it writes nor take
bfloat16 without a framework. The tests read these files with that library.

Each array is named by the checksum of its bytes, so tied weights and replicas are stored once. On loading, each use
gets its own copy, with the dtype and shape that the state file gives. The manifest's checksum of such a file covers
only its first 8 bytes and its header, since the names in the header cover the rest. A header may have 100,000,000
bytes, which is about a million arrays, and a larger save is refused.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Callable, NamedTuple

import numpy as np
import xxhash

from dist_repro.errors import ReproError
from dist_repro.process.memory import Data

#: For each type that safetensors can hold, its name there.
SAFETENSORS_TYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
#: The types that a checkpoint stores under that name, with their bytes. Any other is stored as flat bytes. Frozen.
_WIDTHS = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1}
#: The alignment of torch's own tensors, on which some BLAS kernels' rounding depends.
ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
#: Bytes hashed and moved at a time, which are then still in the processor's cache.
PIECE = 1 << 20
#: So many threads read and hash the arrays of a resume.
THREADS = min(4, os.cpu_count() or 1)


class Blob(NamedTuple):
    dtype: str
    shape: Sequence[int]
    size: int
    read: Callable[[], Data]
    #: For bytes on a device: copies them into the host's memory that it is given.
    copy_to: Callable[[memoryview], None] | None = None
    #: Whether the bytes are a copy already, which training cannot change.
    copied: bool = False


class Span(NamedTuple):
    """Where a blob lies after the header."""

    name: str
    dtype: str
    shape: Sequence[int]
    start: int
    size: int


def checksum(data: Data) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def describe(dtype: str, shape: Sequence[int], size: int, read: Callable[[], Data]) -> Blob:
    if (stored_as := SAFETENSORS_TYPES.get(dtype, "")) in _WIDTHS:
        return Blob(stored_as, shape, size, read)
    return Blob("U8", [size], size, read)


def allocate(size: int) -> memoryview:
    """Aligned memory. A large block starts on a huge page, since those are much quicker to fill."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else ALIGNMENT
    block = np.empty(size + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size].data


def _ordered(blobs: Mapping[str, Blob]) -> list[tuple[str, Blob]]:
    """The blobs in the file's order. Wide types come first, which keeps every array aligned."""
    return sorted(blobs.items(), key=lambda item: -_WIDTHS[item[1].dtype])


def header(blobs: Mapping[str, Blob]) -> bytes:
    """The file's header. It names each blob by its checksum, so a checksum of the header covers the whole file."""
    fields, offset = {}, 0
    for name, blob in _ordered(blobs):
        fields[name] = {"dtype": blob.dtype, "shape": blob.shape, "data_offsets": [offset, offset + blob.size]}
        offset += blob.size
    return framed(json.dumps(fields, separators=(",", ":")).encode())


def framed(text: bytes) -> bytes:
    """Make a header of JSON text: its length comes first, and padding keeps the arrays aligned."""
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def serialize(blobs: Mapping[str, Blob]) -> Iterator[Data]:
    """The pieces of a safetensors file. It fails rather than write bytes that a load would refuse."""
    yield header(blobs)
    for name, blob in _ordered(blobs):
        data, digest = memoryview(blob.read()), xxhash.xxh3_128()
        for start in range(0, len(data), PIECE):
            yield data[start : start + PIECE]
            digest.update(data[start : start + PIECE])
        if digest.hexdigest() != name:
            raise ReproError(
                f"An array of shape {list(blob.shape)} changed while it was being saved. Earlier checkpoints are "
                "unharmed. Keep other threads and processes from changing `state` between steps."
            )


def spans(head: Data) -> list[Span]:
    """What a header lists. A ValueError unless the blobs follow each other without gap or overlap."""
    found, end = [], 0
    try:
        for name, entry in json.loads(bytes(head[8:])).items():
            start, stop = entry["data_offsets"]
            if start != end or type(stop) is not int or stop < start:
                raise ValueError("its arrays overlap or leave gaps")
            if entry["dtype"] not in _WIDTHS:
                raise ValueError("an array has an unknown type")
            found.append(Span(name, entry["dtype"], entry["shape"], end, stop - end))
            end = stop
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(repr(error)) from error
    return found


def parse(data: Data) -> dict[str, Blob]:
    """The arrays of a safetensors file, as views into it."""
    view = memoryview(data)
    start = 8 + int.from_bytes(view[:8], "little")
    return split(spans(view[:start]), view[start:])


def batches(all_spans: Sequence[Span], size: int) -> Iterator[list[Span]]:
    """Group neighbouring blobs into at most `size` bytes each. A larger blob is a group of its own."""
    batch: list[Span] = []
    for span in all_spans:
        if batch and span.start + span.size - batch[0].start > size:
            yield batch
            batch = []
        batch.append(span)
    if batch:
        yield batch


def split(batch: Sequence[Span], data: Data) -> dict[str, Blob]:
    """The blobs of a batch, as views into its bytes."""

    def blob(span: Span) -> Blob:
        part = memoryview(data)[span.start - batch[0].start :][: span.size]
        return Blob(span.dtype, span.shape, span.size, lambda: part)

    return {span.name: blob(span) for span in batch}
