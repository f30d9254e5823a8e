"""Reads a checkpoint's files, and hands out no byte that has not matched its checksum."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import xxhash

from dist_repro.checkpoint import blobs
from dist_repro.checkpoint import manifest as manifests
from dist_repro.checkpoint.blobs import Blob, Span, checksum
from dist_repro.checkpoint.manifest import Damaged, Manifest, Record
from dist_repro.errors import ReproError
from dist_repro.storage.folders import Folder, Reader, read

#: The limit of the safetensors format: about 800,000 arrays.
MAX_HEADER = 100_000_000
#: An object store charges in latency for each request.
_REMOTE_PIECE = 1 << 24


@contextmanager
def _opened(folder: Folder, name: str, size: int | None = None) -> Iterator[tuple[Reader, str]]:
    where = f"{folder.location}/{name}"
    try:
        with folder.open(name) as file:
            if size not in (None, file.size):
                raise Damaged(f"{where} has {file.size} bytes instead of {size}")
            yield file, where
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{where} is missing") from None
    except OSError as error:  # such as a lack of permission, which must not disown the checkpoint
        raise ReproError(f"Cannot read {where} ({error}). Make it readable and try again.") from error


def _mismatch(where: str) -> Damaged:
    return Damaged(f"{where} does not match its checksum")


def manifest(folder: Folder, step: int | None = None) -> Manifest:
    with _opened(folder, manifests.NAME) as (file, where):
        if file.size > manifests.MAX_SIZE:
            raise Damaged(f"{where} has {file.size:,} bytes, and a manifest has at most {manifests.MAX_SIZE:,}")
        found = manifests.parse(bytes(read(file, 0, file.size)), where)
    if step not in (None, found.step):
        raise Damaged(f"{where} is the manifest of step {found.step}")
    return found


def state(folder: Folder, record: Record) -> bytearray:
    with _opened(folder, record.name, record.size) as (file, where):
        data = read(file, 0, file.size)
    if checksum(data) != record.checksum:
        raise _mismatch(where)
    return data


def _spans(file: Reader, record: Record, where: str) -> tuple[int, list[Span]]:
    start = 8 + int.from_bytes(read(file, 0, 8), "little")
    if start > min(file.size, MAX_HEADER) or checksum(head := read(file, 0, start)) != record.checksum:
        raise _mismatch(where)
    try:
        spans = blobs.spans(head)
    except ValueError as error:
        raise Damaged(f"{where} has no valid header: {error}") from None
    if start + sum(span.size for span in spans) != file.size:
        raise Damaged(f"{where} is not as long as its header says")
    return start, spans


def _batch(file: Reader, start: int, batch: list[Span], piece: int, where: str) -> dict[str, Blob]:
    data, digest = blobs.allocate(sum(span.size for span in batch)), xxhash.xxh3_128()
    for offset in range(0, len(data), piece):
        file.read_into(start + batch[0].start + offset, data[offset : offset + piece])
        if len(batch) == 1:
            digest.update(data[offset : offset + piece])
    found = blobs.split(batch, data)
    sums = [digest.hexdigest()] if len(batch) == 1 else [checksum(blob.read()) for blob in found.values()]
    if sums != list(found):
        raise _mismatch(where)
    return found


def tensors(folder: Folder, record: Record, *, keep: bool = True) -> dict[str, Blob]:
    """A file's arrays, each large one in memory of its own. Without `keep` they are only checked."""
    piece = _REMOTE_PIECE if folder.remote else blobs.PIECE
    with _opened(folder, record.name, record.size) as (file, where):
        start, spans = _spans(file, record, where)

        def load(batch: list[Span]) -> dict[str, Blob]:
            found = _batch(file, start, batch, piece, where)
            return found if keep else {}

        batches = list(blobs.batches(spans, piece))
        with ThreadPoolExecutor(blobs.THREADS) as threads:
            loaded = (threads.map if len(batches) > 1 else map)(load, batches)
            return {name: blob for found in loaded for name, blob in found.items()}


def index(folder: Folder, record: Record) -> dict[str, Blob]:
    """A file's arrays, each of which is read and checked when it is asked for."""

    def lazily(span: Span) -> Blob:
        def load() -> memoryview:
            with _opened(folder, record.name, record.size) as (file, where):
                return memoryview(_batch(file, start, [span], _REMOTE_PIECE, where)[span.name].read())

        return Blob(span.dtype, span.shape, span.size, load)

    with _opened(folder, record.name, record.size) as (file, where):
        start, spans = _spans(file, record, where)
    return {span.name: lazily(span) for span in spans}
