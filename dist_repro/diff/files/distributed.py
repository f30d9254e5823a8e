"""Reads a folder from `torch.distributed.checkpoint` as whole tensors, so that their sharding does not count."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dist_repro.diff.files import formats, pickles, rebuilding
from dist_repro.diff.files.spans import Span
from dist_repro.diff.files.values import Flat, Tensor, raw_type

METADATA = ".metadata"


class _Chunk(NamedTuple):
    #: Where it begins in its tensor. None for a value that is no tensor.
    corner: tuple[int, ...] | None
    file: str
    offset: int
    size: int


def is_checkpoint(folder: Path) -> bool:
    index = folder / METADATA
    return index.is_file() and b"torch.distributed.checkpoint" in Span.of(index).head(100)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = pickles.load(Span.of(folder / METADATA).open()).state
        self._described = index["state_dict_metadata"]
        self._chunks: dict[str, list[_Chunk]] = defaultdict(list)
        self._safetensors = functools.lru_cache(1024)(formats.read)
        for key, stored in index["storage_data"].items():
            corner, file = key.state.get("offset"), stored.state["relative_path"]
            if stored.state.get("transform_descriptors"):
                raise ValueError(f"{file} is encoded with {stored.state['transform_descriptors']}, which diff lacks")
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise ValueError(f"it names {file}, which is outside its folder")
            chunk = _Chunk(corner and corner.arguments[0], file, stored.state["offset"], stored.state["length"])
            self._chunks[key.state["fqn"]].append(chunk)

    def files(self) -> set[str]:
        """A rank that had nothing to save has left an empty one."""
        empty = (path.name for path in self._folder.glob("*.distcp") if not path.stat().st_size)
        return {METADATA, *empty, *(chunk.file for chunks in self._chunks.values() for chunk in chunks)}

    def names_in(self, file: str) -> dict[int, str]:
        """By its offset, the name of each value in one shard."""
        return {
            chunk.offset: f"{name} at {list(chunk.corner)}" if any(chunk.corner or ()) else name  # type: ignore[arg-type]
            for name, chunks in self._chunks.items()
            for chunk in chunks
            if chunk.file == file
        }

    def values(self) -> Flat:
        found = Flat()
        for name, about in self._described.items():
            if about.name.endswith(".BytesStorageMetadata"):
                (chunk,) = self._chunks[name]
                found[name] = self._read(name, chunk)
            else:
                dtype = about.state["properties"].state[0].name.removeprefix("torch.")
                shape = about.state["size"].arguments[0]
                found[name] = Tensor(dtype, shape, functools.partial(self._whole, name, dtype, shape))
        return found

    def _read(self, name: str, chunk: _Chunk) -> object:
        file = Span.of(self._folder / chunk.file)
        if chunk.corner is not None and not file.head(4).startswith(b"PK"):
            tensors = self._safetensors(file)
            return tensors[name] if isinstance(tensors, Flat) else None
        return formats.read(file.part(chunk.offset, chunk.size))

    def _whole(self, name: str, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
        parts = []
        for chunk in self._chunks[name]:
            part = rebuilding.rebuild(self._read(name, chunk))
            if not isinstance(part, Tensor) or part.dtype != dtype:
                raise ValueError(f"a part of {name} is no dense tensor of {dtype}")
            parts.append((chunk.corner or (0,) * len(shape), part))
        if len(parts) == 1 and parts[0][1].shape == shape:
            return parts[0][1].read()
        if sum(math.prod(part.shape) for _, part in parts) != math.prod(shape):
            raise ValueError(f"the parts of {name} do not add up to its shape")
        whole, filled = np.empty(shape, raw_type(dtype)), np.zeros(shape, bool)
        for corner, part in parts:
            if all(part.shape):
                box = tuple(slice(start, start + size) for start, size in zip(corner, part.shape))
                whole[box], filled[box] = part.read(), True
        if not filled.all():
            raise ValueError(f"a part of {name} is missing")
        return whole


def read_shard(path: Path, *, named: bool) -> object:
    """One .distcp file. With `named`, its values go by their names in the index beside it."""
    span = Span.of(path)
    if span.size and not span.head(4).startswith(b"PK"):
        return formats.read(span)
    names = Checkpoint(path.parent).names_in(path.name) if named else {}
    found = formats.archives(span)
    if names.keys() != {start for start, _ in found}:
        return [value for _, value in found]
    return {names[start]: value for start, value in found}
