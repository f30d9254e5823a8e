"""Tells a file's format from its first bytes, and reads it. Each reader accounts for every byte, or raises."""

from __future__ import annotations

import json
import math
import pickle
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from dist_repro.checkpoint.blobs import SAFETENSORS_TYPES
from dist_repro.diff.files import numpy_values, pickles, values
from dist_repro.diff.files.spans import Span
from dist_repro.diff.files.torch_values import Storage
from dist_repro.diff.files.values import Flat, Object

#: What reading or comparing a damaged file may raise.
DAMAGE = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, MemoryError, RuntimeError, TypeError, ValueError),
    *(pickle.UnpicklingError, struct.error, tokenize.TokenError, SyntaxError, zipfile.BadZipFile, zlib.error),
)

_ZIP, _ZIP_END, _ZIP_END_SIZE, _ZIP_HEADER_SIZE = b"PK\x03\x04", b"PK\x05\x06", 22, 30
#: The signatures of the two records before the end record, and the first one's offset in its archive.
_ZIP64_END = struct.Struct("<4s52x4s4xQ26x")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
#: The members of torch's archives that describe the archive itself.
_BOOKKEEPING = (
    "version",
    "byteorder",
    ".format_version",
    ".storage_alignment",
    ".data/serialization_id",
    ".data/version",
)
_TORCH_TYPES = {code: name for name, code in SAFETENSORS_TYPES.items()}


class UnknownFormat(ValueError):
    pass


def read(span: Span) -> object:
    head = span.head(9)
    if head.startswith(_ZIP):
        found = [value for _, value in archives(span)]
        return found[0] if len(found) == 1 else Object("several archives", {"": found})
    if head.startswith(b"\x93NUMPY"):
        return numpy_values.read_npy(span)
    if head[8:] == b"{" and int.from_bytes(head[:8], "little") <= span.size - 8:
        return _safetensors(span)
    if head.startswith(b"\x80"):
        return _pickles(span)
    raise UnknownFormat("its format is not known")


def archives(span: Span) -> list[tuple[int, object]]:
    """The start and value of each of the zip archives that lie end to end. Only an archive's end tells its start."""
    found = []
    while span.size:
        last = _last_archive(span)
        with zipfile.ZipFile(last.open()) as archive:
            end_size = _ZIP_END_SIZE + len(archive.comment)
            if span.part(span.size - end_size, end_size).head(4) != _ZIP_END:
                raise ValueError("it has bytes that belong to no archive")
            start = span.size - last.size + min(member.header_offset for member in archive.infolist())
            members = dict(_members(archive, last))
            if len(members) != sum(not member.is_dir() for member in archive.infolist()):
                raise ValueError("two members of an archive have one name")
        found.append((start, _archive(members)))
        span = span.part(0, start)
    return found[::-1]


def _last_archive(span: Span) -> Span:
    """Cut off what comes before a zip64 archive, as torch's are. zipfile may take another's end record for its own."""
    if span.size < _ZIP64_END.size:
        return span
    record, locator, offset = _ZIP64_END.unpack(span.part(span.size - _ZIP64_END.size, _ZIP64_END.size).view())
    size = offset + _ZIP64_END.size
    return span.part(span.size - size, size) if (record, locator) == (b"PK\x06\x06", b"PK\x06\x07") else span


def _members(archive: zipfile.ZipFile, span: Span) -> Iterator[tuple[str, Span]]:
    for member in archive.infolist():
        if member.is_dir():
            continue
        if member.compress_type != zipfile.ZIP_STORED:
            yield member.filename, Span.of(archive.read(member))
            continue
        header = span.part(member.header_offset, _ZIP_HEADER_SIZE).view()
        signature, name_size, extra_size = struct.unpack("<4s22xHH", header)
        if signature != _ZIP:
            raise ValueError("a member of an archive has no header")
        yield member.filename, span.part(member.header_offset + len(header) + name_size + extra_size, member.file_size)


def _archive(members: dict[str, Span]) -> object:
    folder = next(iter(members)).partition("/")[0] + "/"
    if f"{folder}data.pkl" in members and all(name.startswith(folder) for name in members):
        return _torch_archive({name.removeprefix(folder): span for name, span in members.items()})
    if not all(name.endswith(".npy") for name in members):
        return Object("zip archive", {name: values.raw_bytes(span) for name, span in members.items()})
    arrays = Flat()
    arrays.update({name.removesuffix(".npy"): numpy_values.read_npy(span) for name, span in members.items()})
    return arrays


def _torch_archive(members: dict[str, Span]) -> object:
    if "byteorder" in members and members["byteorder"].head(6) != b"little":
        raise ValueError("it was saved on a big-endian machine")
    storages = {name.removeprefix("data/"): members.pop(name) for name in list(members) if name.startswith("data/")}
    value = pickles.load(members.pop("data.pkl").open(), lambda identifier: Storage.of(identifier, storages))
    code = {name: values.raw_bytes(span) for name, span in members.items() if name not in _BOOKKEEPING}
    return Object("TorchScript archive", {**code, "": value}) if code else value


def _pickles(span: Span) -> object:
    file, found = span.open(), []
    while file.tell() < span.size:
        value = pickles.load(file)
        found.append(_legacy_torch(span, file) if value == _LEGACY_MAGIC else value)
    return found[0] if len(found) == 1 else Object("several pickles", {"": found})


def _legacy_torch(span: Span, file: BinaryIO) -> object:
    """The format before torch 1.6, which torch still uses for a tensor in a plain pickle."""
    spans: dict[str, Span] = {}
    widths: dict[str, int] = {}

    def storage(identifier: Any) -> object:
        if identifier[0] == "module":
            return identifier[1]
        if identifier[5] is not None:
            raise ValueError("it has a view of a storage, as torch wrote them before 0.4")
        found = Storage.of(identifier, spans)
        widths[found.key] = values.raw_type(found.dtype).itemsize
        return found

    pickles.load(file), pickles.load(file)  # the format's version, and the sizes of C's types
    value = pickles.load(file, storage)
    for key in pickles.load(file):
        size = int.from_bytes(file.read(8), "little") * widths[key]
        spans[key] = span.part(file.tell(), size)
        file.seek(file.tell() + size)
    return value


pickles.READERS["torch.storage._load_from_bytes"] = lambda data: _pickles(Span.of(data))


def _safetensors(span: Span) -> Flat:
    size = int.from_bytes(span.head(8), "little")
    header, data = json.loads(bytes(span.part(8, size).view())), span.part(8 + size, span.size - 8 - size)
    tensors = Flat()
    tensors.metadata = dict(header.pop("__metadata__", None) or {})
    bounds = sorted(about["data_offsets"] for about in header.values())
    if [0, *(end for _, end in bounds)] != [*(start for start, _ in bounds), data.size]:
        raise ValueError("its tensors do not fill it")
    for name, about in header.items():
        (start, end), shape = about["data_offsets"], tuple(about["shape"])
        dtype, part = _TORCH_TYPES.get(about["dtype"], about["dtype"]), data.part(start, end - start)
        if math.prod(shape) * values.raw_type(dtype).itemsize == part.size:
            tensors[name] = values.stored(part, dtype, shape)
        else:  # several values to a byte
            tensors[name] = Object(f"{dtype} {shape}", {"": values.raw_bytes(part)})
    return tensors
