"""What a file is read into, besides Python's own numbers, strings and containers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dist_repro.diff.files.spans import Span


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    #: Returns an array of that shape, in any layout, whose elements are the values' raw bytes.
    read: Callable[[], NDArray[Any]]
    #: What it is loaded as, if the format says so.
    kind: str = ""


class Object(NamedTuple):
    """Any other value. The part named "" is the value itself, and adds nothing to a path."""

    name: str
    parts: dict[Any, object]


class Flat(dict[str, object]):
    """The values of a format that has no nesting, by their dotted names."""

    #: The strings in a safetensors file's header.
    metadata: dict[str, object]

    def __init__(self) -> None:
        self.metadata = {}


def raw_type(dtype: str) -> np.dtype[np.void]:
    """For the name of one of torch's types."""
    bits = re.search(r"[0-9]+", dtype)
    return np.dtype(f"V{max(1, int(bits[0]) // 8) if bits else 1}")


def stored(span: Span, dtype: str, shape: Sequence[int]) -> Tensor:
    """A tensor whose elements fill a span in row-major order."""
    return Tensor(dtype, tuple(shape), lambda: np.frombuffer(span.view(), raw_type(dtype)).reshape(shape))


def raw_bytes(span: Span) -> Tensor:
    return stored(span, "bytes", [span.size])
