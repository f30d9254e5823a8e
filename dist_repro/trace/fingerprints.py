"""Fingerprints of values. Those on an accelerator are computed there, and read back when they are ready."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, Union

import numpy as np
import xxhash

from dist_repro import frameworks

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PLAIN = frozenset({type(None), bool, int, float, complex, str})
_MAX_DEPTH = 16


class Pending(Protocol):
    """A value on its way from a device."""

    def ready(self) -> bool:
        """It never waits. The first call starts the transfer."""

    def result(self) -> Any: ...


Part = Union[bytes, Pending]


class TensorFingerprinter(Protocol):
    """A framework's tensors."""

    def part(self, value: object) -> Part | None:
        """A few bytes that stand for a tensor. None for any other value."""

    def scalar(self, value: object) -> bool | int | float | Pending | None:
        """The number in a tensor with one element. None for any other value."""


FINGERPRINTERS = frameworks.Slot[TensorFingerprinter]()


class Fingerprint:
    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self.parts = list(parts)

    def ready(self) -> bool:
        return all([part.ready() for part in self.parts if not isinstance(part, bytes)])  # noqa: C419

    def result(self) -> str:
        return xxhash.xxh3_64_hexdigest(b"".join([p if isinstance(p, bytes) else p.result() for p in self.parts]))


def of(value: object) -> Fingerprint:
    """Covers tensors, arrays and plain values in any containers. Of another object only the type counts."""
    found = Fingerprint()
    _add(value, found.parts, FINGERPRINTERS.active(), 0)
    return found


def _text(value: object) -> bytes:
    return xxhash.xxh3_64_digest(repr(value).encode())


def of_array(array: NDArray[np.generic]) -> bytes:
    if array.dtype.hasobject:
        return of(array.tolist()).result().encode()
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return xxhash.xxh3_64_digest(data, _text((array.dtype.str, array.shape))[0])


def _tensor(value: object, fingerprinters: list[TensorFingerprinter]) -> Part | None:
    for fingerprinter in fingerprinters:
        if (part := fingerprinter.part(value)) is not None:
            return part
    return None


def _add(value: object, parts: list[Part], fingerprinters: list[TensorFingerprinter], depth: int) -> None:
    cls = type(value)
    children: Iterable[object] = ()
    if cls in _PLAIN:
        parts.append(_text(value))
    elif isinstance(value, (list, tuple)):
        if _PLAIN.issuperset(map(type, value)):
            parts.append(_text(list(value)))
        else:
            children = value
    elif (part := _tensor(value, fingerprinters)) is not None:
        parts.append(part)
    elif isinstance(value, (bytes, bytearray)):
        parts.append(xxhash.xxh3_64_digest(value, 1))
    elif isinstance(value, Mapping):
        children = sorted(value.items(), key=lambda item: repr(item[0]) if type(item[0]) in _PLAIN else "")
    elif isinstance(value, (set, frozenset)):
        parts.append(_text(sorted(repr(item) for item in value if type(item) in _PLAIN)))
    elif hasattr(cls, "__array_interface__"):
        parts.append(of_array(np.asarray(value)))
    elif dataclasses.is_dataclass(cls):
        children = [getattr(value, field.name, None) for field in dataclasses.fields(cls)]
    else:
        parts.append(_text(cls.__name__))
    if depth < _MAX_DEPTH:
        for child in children:
            _add(child, parts, fingerprinters, depth + 1)


def loggable(value: object) -> bool | float | str | Pending | None:
    """A number or a short text as itself, and anything else as its fingerprint."""
    if isinstance(value, (np.generic, np.ndarray)) and value.size == 1:
        value = value.item()
    if value is None or isinstance(value, (bool, float)) or (isinstance(value, int) and value.bit_length() <= 128):
        return value
    if isinstance(value, str) and len(value) <= 200:
        return value
    for fingerprinter in FINGERPRINTERS.active():
        if (number := fingerprinter.scalar(value)) is not None:
            return number
    return of(hex(value) if isinstance(value, int) else value)


def is_pending(value: object) -> bool:
    return hasattr(value, "ready")
