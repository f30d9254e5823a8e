"""Python's global generator.

`random.getstate` makes 625 integers, which is too slow for every batch. So the state is copied as bytes, where a
probe has shown that it lies as expected.
"""

from __future__ import annotations

import functools
import random
import struct
from typing import Any

from dist_repro.process import memory
from dist_repro.rng import generator_types

NAME = "python"
KINDS = (generator_types.PYTHON,)

_GENERATOR: Any = random._inst
#: The count of words used, then the words.
_LAYOUT = struct.Struct("=625I")
#: The count and two words. All words change together, so those stand for the rest.
_POSITION = 12


def _packed(generator: Any) -> bytes:
    words = generator.getstate()[1]
    return _LAYOUT.pack(words[-1], *words[:-1])


@functools.cache
def _window() -> memoryview | None:
    probe, start = random.Random(1), object.__basicsize__
    probe.random()
    if type(probe).__basicsize__ < start + _LAYOUT.size:
        return None
    known = memory.window(id(probe) + start, _LAYOUT.size) == _packed(probe)
    return memory.window(id(_GENERATOR) + start, _LAYOUT.size) if known else None


def reset() -> None:
    """Nothing outlives `rekey`."""


def rekey(key: bytes, devices: object) -> None:
    _GENERATOR.seed(int.from_bytes(key, "little"))


def capture(devices: object) -> Any:
    window = _window()
    return _GENERATOR.getstate() if window is None else (window.tobytes(), _GENERATOR.gauss_next)


def restore(snapshot: Any) -> None:
    if (window := _window()) is None:
        _GENERATOR.setstate(snapshot)
    else:
        window[:], _GENERATOR.gauss_next = snapshot


def position(devices: object) -> bytes:
    return bytes((_window() or _packed(_GENERATOR))[:_POSITION])


def export() -> Any:
    return generator_types.PYTHON.pack(_GENERATOR.getstate())


def load(exported: Any) -> None:
    _GENERATOR.setstate(generator_types.PYTHON.unpack(exported))
