"""Array bytes, addressed by their hash, and the safetensors file that holds them.

The layout is written here because the safetensors library can neither hash while it writes nor take
bfloat16 without a framework. The tests read these files with that library.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Callable, NamedTuple

import xxhash

from dist_repro.cluster.transport import Data

#: Safetensors' name and size for each type it has. Any other is stored as flat bytes.
_TYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
_WIDTHS = dict(_TYPES.values())


class Blob(NamedTuple):
    dtype: str
    shape: Sequence[int]
    size: int
    #: Called when the bytes are needed, so that a device's tensors pass through the host one by one.
    read: Callable[[], Data]


def checksum(data: Data) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def describe(dtype: str, shape: Sequence[int], size: int, read: Callable[[], Data]) -> Blob:
    if dtype in _TYPES:
        return Blob(_TYPES[dtype][0], shape, size, read)
    return Blob("U8", [size], size, read)


def serialize(blobs: Mapping[str, Blob]) -> Iterator[Data]:
    """The pieces of a safetensors file. Wide types come first, which keeps every array aligned."""
    ordered = sorted(blobs.items(), key=lambda item: -_WIDTHS[item[1].dtype])
    header, offset = {}, 0
    for name, blob in ordered:
        header[name] = {
            "dtype": blob.dtype,
            "shape": blob.shape,
            "data_offsets": [offset, offset + blob.size],
        }
        offset += blob.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, blob in ordered:
        yield blob.read()


def parse(data: Data) -> dict[str, Blob]:
    """The arrays of a safetensors file, as views into it."""
    view = memoryview(data)
    start = 8 + int.from_bytes(view[:8], "little")

    def blob(dtype: str, shape: list[int], data_offsets: list[int]) -> Blob:
        part = view[start + data_offsets[0] : start + data_offsets[1]]
        return Blob(dtype, shape, len(part), lambda: part)

    return {name: blob(**entry) for name, entry in json.loads(bytes(view[8:start])).items()}
