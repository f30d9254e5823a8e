"""Compares two files from `torch.save` or in the safetensors format, tensor by tensor.

It needs no torch, and runs nothing that a file names.
"""

from __future__ import annotations

import json
import math
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Callable, ClassVar, NamedTuple

import numpy as np
import xxhash

from dist_repro.checkpoint.blobs import SAFETENSORS_TYPES
from dist_repro.diff import arrays
from dist_repro.diff.report import Difference, Report, Value
from dist_repro.errors import ReproError

#: Limits for a file's values, the length of its header, and the elements of a tensor that shares its few.
_MAX_VALUES, _MAX_HEADER, _MAX_EXPANDED = 2_000_000, 100 << 20, 1 << 26
_DAMAGE = (ArithmeticError, AttributeError, EOFError, LookupError, RecursionError, TypeError, ValueError, MemoryError)
_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    #: Its elements' bytes, in row-major order.
    read: Callable[[], bytes]


class Call:
    """Stands for every class and function of a pickle. It only remembers what it is given."""

    name: ClassVar[str] = ""
    parts: dict[str, Any]

    def __new__(cls, *args: object, **kwargs: object) -> Call:
        call = super().__new__(cls)
        call.parts = {"arguments": [*args, *kwargs.values()]}
        return call

    def __setstate__(self, state: object) -> None:
        self.parts["state"] = state

    def __setitem__(self, key: object, value: object) -> None:
        self.parts.setdefault("items", {})[key] = value

    def append(self, item: object) -> None:
        self.parts.setdefault("elements", []).append(item)


class Storage(NamedTuple):
    archive: zipfile.ZipFile
    member: str
    dtype: str

    def read(self) -> bytes:
        return self.archive.read(self.member)


class _Reader(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        super().__init__(archive.open(member), encoding="utf-8")
        self._archive, self._folder = archive, member.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> type:
        return type("Call", (Call,), {"name": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Storage:
        _, kind, key, *_ = identifier
        name = kind.name.rpartition(".")[2].removesuffix("Storage")
        return Storage(self._archive, f"{self._folder}data/{key}", _STORAGES.get(name, name))


def _unpickle(path: Path) -> object:
    archive = zipfile.ZipFile(path)
    member = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
    if member is None:
        raise ReproError(f"{path} is a zip file that torch.save has not written. Pass a .pt or .safetensors file.")
    return _Reader(archive, member).load()


def _width(dtype: str) -> int:
    bits = re.search(r"[0-9]+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def _tensor(storage: Storage, offset: int, shape: Sequence[int], strides: Sequence[int], *rest: object) -> Tensor:
    named = [one.name for one in rest if isinstance(one, type) and issubclass(one, Call)]
    dtype = named[0].removeprefix("torch.") if named else storage.dtype
    width = _width(dtype)

    def read() -> bytes:
        data = storage.read()
        if math.prod(shape) > max(len(data), _MAX_EXPANDED):
            raise ValueError("a tensor is far larger than its storage")
        steps = [stride * width for stride in strides]
        return np.ndarray(shape, f"V{width}", data, offset * width, steps).tobytes() if all(shape) else b""

    return Tensor(dtype, tuple(shape), read)


def _leaves(value: object, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, Tensor | str]]:
    """Each tensor or plain value, with its path. A state_dict's tensors keep their names, as in a safetensors file."""
    children: Iterable[tuple[object, object]] | None = None
    if id(value) in above:
        value = "a reference to what holds it"
    elif isinstance(value, Call):
        arguments, rest = value.parts["arguments"], {k: v for k, v in value.parts.items() if k != "arguments"}
        if value.name in ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"):
            value = _tensor(*arguments)
        elif value.name.startswith("torch._utils._rebuild_parameter"):
            children = [("", arguments[0])]
        elif value.name == "collections.OrderedDict":
            children = rest.get("items", {}).items()
        else:
            children = [("type", value.name), *enumerate(arguments), *(("", part) for part in rest.values())]
    elif isinstance(value, Storage):
        value = Tensor("uint8", (value.archive.getinfo(value.member).file_size,), value.read)
    elif isinstance(value, dict) and value:
        children = value.items()
    elif isinstance(value, (list, tuple)) and value:
        children = enumerate(value)
    if children is None:
        yield path, value if isinstance(value, Tensor) else _text(value)
    for key, child in children or ():
        yield from _leaves(child, ".".join(filter(None, [path, _key(key)])), (*above, id(value)))


def _key(key: object) -> str:
    return key if isinstance(key, str) else _text(key)


def _text(value: object) -> str:
    if isinstance(value, (type, Call)):
        return str(getattr(value, "name", ""))
    text = repr(sorted(map(_text, value)) if isinstance(value, (set, frozenset)) else value)
    return text if len(text) <= 60 else f"{text[:30]}... (hash {xxhash.xxh3_64_hexdigest(ascii(text).encode())})"


def _safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > _MAX_HEADER or not (header := file.read(size)).startswith(b"{"):
            raise ReproError(
                f"{path} is neither a safetensors file nor from torch.save since torch 1.6. Pass one of those."
            )

    def reader(start: int, end: int) -> Callable[[], bytes]:
        if not 0 <= start <= end <= path.stat().st_size - 8 - size:
            raise ValueError("it is cut short")
        return lambda: np.fromfile(path, np.uint8, end - start, offset=8 + size + start).tobytes()

    names = {code: name for name, code in SAFETENSORS_TYPES.items()}
    for name, about in json.loads(header).items():
        if name != "__metadata__":
            dtype = names.get(about["dtype"], about["dtype"])
            yield name, Tensor(dtype, tuple(about["shape"]), reader(*about["data_offsets"]))


def _values(path: Path) -> dict[str, Tensor | str]:
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    found: dict[str, Tensor | str] = {}
    for count, (name, value) in enumerate(_leaves(_unpickle(path), "", ()) if zipped else _safetensors(path)):
        if count > _MAX_VALUES:
            raise ReproError(f"{path} holds more than {_MAX_VALUES:,} values. Keep long lists as tensors.")
        found[f"{name} #{count}" if name in found else name] = value
    return found


def _detail(ours: Tensor | str | None, theirs: Tensor | str | None) -> str | None:
    if ours is None or theirs is None:
        return f"only in {'B' if ours is None else 'A'}"
    forms = [f"{one.dtype} {one.shape}" if isinstance(one, Tensor) else one for one in (ours, theirs)]
    if forms[0] != forms[1]:
        return " against ".join(forms)
    if isinstance(ours, str) or isinstance(theirs, str) or (left := ours.read()) == (right := theirs.read()):
        return None
    return f"{forms[0]}, {arrays.difference(arrays.elements(left, ours.dtype), arrays.elements(right, ours.dtype))}"


def compare_files(a: Path, b: Path) -> Report:
    report = Report(str(a), str(b), "files", [0])
    try:
        left, right = _values(a), _values(b)
        details = {name: _detail(left.get(name), right.get(name)) for name in {**left, **right}}
    except (*_DAMAGE, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise ReproError(f"{a} or {b} is damaged ({error!s:.200}). Copy or write it again.") from None
    report.values = [Value(name or "the value", [0], detail) for name, detail in details.items() if detail]
    if report.values:
        names = [value.path for value in report.values]
        explanation = "Files do not show where two runs parted. Trace both with `dist-repro run --trace` to see that."
        report.first_difference = Difference(0, [0], "state", names, names[0], "earlier step", explanation)
    return report
