"""Reads what `torch.save` has written, without torch and without running anything that the file names."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from dist_repro.errors import ReproError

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


class Call:
    """Stands for every class and function of a pickle. It only remembers what it is given."""

    name: ClassVar[str] = ""
    parts: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Call:
        call = super().__new__(cls)
        call.parts = {"arguments": [*args, *kwargs.values()]}
        return call

    def __setstate__(self, state: Any) -> None:
        self.parts["state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts.setdefault("items", {})[key] = value

    def append(self, item: Any) -> None:
        self.parts.setdefault("elements", []).append(item)


class Storage(NamedTuple):
    archive: zipfile.ZipFile
    member: str
    dtype: str


class _Reader(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        super().__init__(archive.open(member), encoding="utf-8")
        self._archive, self._folder = archive, member.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        return type("Call", (Call,), {"name": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Storage:
        _, kind, key, *_ = identifier
        name = kind.name.rpartition(".")[2].removesuffix("Storage")
        return Storage(self._archive, f"{self._folder}data/{key}", _STORAGES.get(name, name))


def load(path: Path) -> Any:
    archive = zipfile.ZipFile(path)
    member = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
    if member is None:
        raise ReproError(f"{path} is a zip file that torch.save has not written. Pass a .pt or .safetensors file.")
    return _Reader(archive, member).load()
