"""Writes one entry of a checkpoint as an ordinary safetensors file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dist_repro.checkpoint.blobs import SAFETENSORS_TYPES, Blob, framed
from dist_repro.checkpoint.contents import Checkpoint, well_formed
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.checkpoint.records import SavedEntry
from dist_repro.errors import ReproError

_MODELS = ("torch.Module", "keras.Layer")


def _choose(entries: Mapping[str, SavedEntry], name: str | None) -> str:
    """The name of the entry to export: the one that was asked for, or else the model's."""
    models = [one for one, entry in entries.items() if entry["kind"] in _MODELS] or list(entries)
    if name is None and (len(models) == 1 or "model" in models):
        return "model" if "model" in models else models[0]
    if name is None or name not in entries:
        cause = "It is not clear which entry is the model." if name is None else f"There is no entry {name!r}."
        raise ReproError(f"{cause} Choose one of the checkpoint's entries with --entry: {', '.join(entries)}.")
    return name


def _arrays(value: object, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _arrays(item, f"{path}.{key}" if path else str(key))
    elif hasattr(value, "shape"):
        yield path, value


def _stored(name: str, array: Any) -> tuple[str, Blob]:
    """Its type in the file, and its bytes in row-major order."""
    if not hasattr(array, "is_sparse"):  # it is not torch's
        array = np.array(array, order="C")
    elif not array.is_sparse:
        array = array.contiguous()
    dtype = str(array.dtype).removeprefix("torch.")
    node = (encoder := Encoder()).encode(array, name)
    if dtype not in SAFETENSORS_TYPES or "data" not in node:
        raise ReproError(f"{name} is sparse or of type {dtype}, which safetensors cannot hold. Use dist_repro.load().")
    return SAFETENSORS_TYPES[dtype], encoder.blobs[node["data"]]


def export(checkpoint: Checkpoint, name: str | None, path: Path) -> tuple[str, int]:
    """Write the file. Returns the entry's name, and how many tensors it has."""
    with well_formed(checkpoint.where):
        entries = checkpoint.tree(0)["entries"]
        name = _choose(entries, name)
        arrays = {key or name: array for key, array in _arrays(checkpoint.decoder().decode(entries[name]["state"]), "")}
    if not arrays:
        raise ReproError(f"The entry {name!r} holds no tensors. Choose another with --entry: {', '.join(entries)}.")
    header: dict[str, object] = {"__metadata__": {"format": "pt", "step": str(checkpoint.manifest.step)}}
    blobs, end = [], 0
    for key, array in sorted(arrays.items(), key=lambda item: -getattr(item[1].dtype, "itemsize", 1)):  # for alignment
        dtype, blob = _stored(key, array)
        header[key] = {"dtype": dtype, "shape": list(array.shape), "data_offsets": [end, end := end + blob.size]}
        blobs.append(blob)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with partial.open("wb") as file:
            file.write(framed(json.dumps(header).encode()))
            file.writelines(blob.read() for blob in blobs)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return name, len(arrays)
