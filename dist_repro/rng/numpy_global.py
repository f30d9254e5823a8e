"""NumPy's global generator.

Its own `seed`, `get_state` and `set_state` take longer than all the rest of keying a batch. So the state is copied
as bytes, where a probe has shown that it lies as expected.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from typing import Any, NamedTuple

import numpy as np

from dist_repro.process import memory
from dist_repro.rng import generator_types

NAME = "numpy"
KINDS = (generator_types.NUMPY_LEGACY, generator_types.NUMPY)

_GENERATOR: Any = np.random.mtrand._rand
_WORDS = 624
#: After the words comes the position. This one says that none of them has been used.
_UNUSED = _WORDS.to_bytes(4, "little")
#: Normal samples are made in pairs: whether the second is waiting, and its value.
_SPARE = struct.Struct("<i4xd")
_NO_SPARE = _SPARE.pack(0, 0.0)


class _Windows(NamedTuple):
    twister: memoryview
    spare: memoryview


def _twister(bits: Any) -> memoryview:
    return memory.window(bits.ctypes.state_address, 4 * _WORDS + 4)


@functools.cache
def _spare_offset() -> int | None:
    """Where a `RandomState` keeps its spare normal sample. None if its layout, or the twister's, is unknown."""
    probe: Any = np.random.RandomState(0)
    probe.standard_normal()
    _, words, position, _, spare = probe.get_state()
    whole = memory.window(id(probe), type(probe).__basicsize__).tobytes()
    offset = whole.find(struct.pack("<d", spare)) - 8
    expected = words.astype("<u4").tobytes() + position.to_bytes(4, "little")
    known = offset > 0 and _SPARE.unpack_from(whole, offset) == (1, spare)
    return offset if known and _twister(probe._bit_generator) == expected else None


@functools.lru_cache(maxsize=1)  # which also keeps `bits` alive
def _windows(bits: Any) -> _Windows | None:
    offset = _spare_offset()
    if offset is None or type(bits) is not np.random.MT19937:
        return None
    return _Windows(_twister(bits), memory.window(id(_GENERATOR) + offset, _SPARE.size))


def reset() -> None:
    """Nothing outlives `rekey`."""


def rekey(key: bytes, devices: object) -> None:
    bits = _GENERATOR._bit_generator
    if type(bits) is not np.random.MT19937:  # the user has installed another
        np.random.seed(np.frombuffer(key, "<u4"))
        return
    words = hashlib.shake_128(key).digest(4 * _WORDS)
    if windows := _windows(bits):
        windows.twister[:], windows.spare[:] = words + _UNUSED, _NO_SPARE
    else:
        np.random.set_state(("MT19937", np.frombuffer(words, "<u4"), _WORDS, 0, 0.0))


def capture(devices: object) -> Any:
    bits = _GENERATOR._bit_generator
    windows = _windows(bits)
    if windows is None:
        return bits, generator_types.NUMPY_LEGACY.get(_GENERATOR)
    return bits, (windows.twister.tobytes(), windows.spare.tobytes())


def restore(snapshot: Any) -> None:
    bits, state = snapshot
    if bits is not _GENERATOR._bit_generator:
        np.random.set_bit_generator(bits)  # type: ignore[attr-defined,unused-ignore]
    if windows := _windows(bits):
        windows.twister[:], windows.spare[:] = state
    else:
        generator_types.NUMPY_LEGACY.set(_GENERATOR, state)


def position(devices: object) -> bytes:
    """All words change together, so two of them stand for the rest."""
    bits = _GENERATOR._bit_generator
    windows = _windows(bits)
    return windows.twister[-12:].tobytes() if windows else repr(bits.state).encode()


def export() -> Any:
    return generator_types.NUMPY_LEGACY.pack(generator_types.NUMPY_LEGACY.get(_GENERATOR))


def load(exported: Any) -> None:
    generator_types.NUMPY_LEGACY.set(_GENERATOR, generator_types.NUMPY_LEGACY.unpack(exported))
