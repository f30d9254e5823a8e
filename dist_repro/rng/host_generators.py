"""The global generators of the libraries that are no frameworks: Python, NumPy, OpenCV and numba.

Python's and NumPy's own calls to seed, get and set a state take longer than all the rest of keying a batch. So their
states are copied as bytes, where a probe has shown that they lie as expected.
"""

from __future__ import annotations

import functools
import hashlib
import random
import struct
import sys
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from dist_repro.process import memory
from dist_repro.rng import generator_types, keys


class _Library:
    def reset(self) -> None:
        """Nothing outlives `rekey`."""


# Python

_PYTHON: Any = random._inst
#: The count of words used, then the words.
_LAYOUT = struct.Struct("=625I")
#: The count and two words. All words change together, so those stand for the rest.
_POSITION = 12


def _packed(generator: random.Random) -> bytes:
    words = generator.getstate()[1]
    return _LAYOUT.pack(words[-1], *words[:-1])


@functools.cache
def _python_window() -> memoryview | None:
    probe, start = random.Random(1), object.__basicsize__
    probe.random()
    if type(probe).__basicsize__ < start + _LAYOUT.size:
        return None
    known = memory.window(id(probe) + start, _LAYOUT.size) == _packed(probe)
    return memory.window(id(_PYTHON) + start, _LAYOUT.size) if known else None


class _Python(_Library):
    NAME = "python"
    KINDS = (generator_types.PYTHON,)

    def rekey(self, key: bytes, devices: object) -> None:
        _PYTHON.seed(int.from_bytes(key, "little"))

    def capture(self, devices: object) -> object:
        window = _python_window()
        return _PYTHON.getstate() if window is None else (window.tobytes(), _PYTHON.gauss_next)

    def restore(self, snapshot: Any) -> None:
        if (window := _python_window()) is None:
            _PYTHON.setstate(snapshot)
        else:
            window[:], _PYTHON.gauss_next = snapshot

    def position(self, devices: object) -> bytes:
        return bytes((_python_window() or _packed(_PYTHON))[:_POSITION])

    def export(self) -> object:
        return generator_types.PYTHON.pack(_PYTHON.getstate())

    def load(self, exported: object) -> None:
        _PYTHON.setstate(generator_types.PYTHON.unpack(exported))


# NumPy

_NUMPY: Any = np.random.mtrand._rand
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
def _numpy_windows(bits: Any) -> _Windows | None:
    offset = _spare_offset()
    if offset is None or type(bits) is not np.random.MT19937:
        return None
    return _Windows(_twister(bits), memory.window(id(_NUMPY) + offset, _SPARE.size))


class _NumPy(_Library):
    NAME = "numpy"
    KINDS = (generator_types.NUMPY_LEGACY, generator_types.NUMPY)

    def rekey(self, key: bytes, devices: object) -> None:
        bits = _NUMPY._bit_generator
        if type(bits) is not np.random.MT19937:  # the user has installed another
            np.random.seed(np.frombuffer(key, "<u4"))
            return
        words = hashlib.shake_128(key).digest(4 * _WORDS)
        if windows := _numpy_windows(bits):
            windows.twister[:], windows.spare[:] = words + _UNUSED, _NO_SPARE
        else:
            np.random.set_state(("MT19937", np.frombuffer(words, "<u4"), _WORDS, 0, 0.0))

    def capture(self, devices: object) -> object:
        bits = _NUMPY._bit_generator
        windows = _numpy_windows(bits)
        if windows is None:
            return bits, generator_types.NUMPY_LEGACY.get(_NUMPY)
        return bits, (windows.twister.tobytes(), windows.spare.tobytes())

    def restore(self, snapshot: Any) -> None:
        bits, state = snapshot
        if bits is not _NUMPY._bit_generator:
            np.random.set_bit_generator(bits)  # type: ignore[attr-defined,unused-ignore]
        if windows := _numpy_windows(bits):
            windows.twister[:], windows.spare[:] = state
        else:
            generator_types.NUMPY_LEGACY.set(_NUMPY, state)

    def position(self, devices: object) -> bytes:
        """All words change together, so two of them stand for the rest."""
        bits = _NUMPY._bit_generator
        windows = _numpy_windows(bits)
        return windows.twister[-12:].tobytes() if windows else repr(bits.state).encode()

    def export(self) -> object:
        return generator_types.NUMPY_LEGACY.pack(generator_types.NUMPY_LEGACY.get(_NUMPY))

    def load(self, exported: object) -> None:
        generator_types.NUMPY_LEGACY.set(_NUMPY, generator_types.NUMPY_LEGACY.unpack(exported))


PYTHON, NUMPY = _Python(), _NumPy()


# OpenCV and numba


class _OpenCV:
    """Its generator can be seeded, but not read. So a snapshot is a seed, which the generator then goes on from."""

    NAME = "cv2"
    _seed = 1

    def rekey(self, key: bytes, devices: object) -> None:
        self.restore(keys.integer(key, 31))

    def _draw(self) -> list[int]:
        return list(sys.modules["cv2"].randu(np.zeros(2, np.int32), 1, 2**31 - 1).ravel().tolist())

    def capture(self, devices: object) -> int:
        """The last seed if nothing has been drawn since, and else a newly drawn one."""
        drawn = self._draw()
        self.restore(self._seed)
        self.restore(self._seed if self._draw() == drawn else drawn[0])
        return self._seed

    def restore(self, snapshot: int) -> None:
        self._seed = snapshot
        sys.modules["cv2"].setRNGSeed(snapshot)

    def export(self) -> int:
        return self.capture(None)

    def load(self, exported: int) -> None:
        self.restore(exported)


class _Numba:
    """Compiled code has two generators of its own, which stand for `random` and `np.random`."""

    NAME = "numba"

    def _helpers(self) -> tuple[ModuleType, list[int]]:
        """The public way, a compiled call of `seed`, would cost each process a second, and cannot read the state."""
        helpers = sys.modules["numba._helperlib"]
        return helpers, [helpers.rnd_get_py_state_ptr(), helpers.rnd_get_np_state_ptr()]

    def rekey(self, key: bytes, devices: object) -> None:
        helpers, generators = self._helpers()
        for generator, half in zip(generators, (key[:16], key[16:])):
            helpers.rnd_seed(generator, half)

    def capture(self, devices: object) -> list[list[object]]:
        helpers, generators = self._helpers()
        return [list(helpers.rnd_get_state(generator)) for generator in generators]

    def restore(self, snapshot: list[list[object]]) -> None:
        helpers, generators = self._helpers()
        for generator, state in zip(generators, snapshot):
            helpers.rnd_set_state(generator, tuple(state))

    def export(self) -> list[list[object]]:
        return self.capture(None)

    def load(self, exported: list[list[object]]) -> None:
        self.restore(exported)


#: Each with a name that its module has once it has been imported in full.
_OPTIONAL = ((_OpenCV(), "setRNGSeed"), (_Numba(), "njit"))


def imported() -> list[_OpenCV | _Numba]:
    """Those of OpenCV and numba that the program has imported."""
    return [library for library, name in _OPTIONAL if hasattr(sys.modules.get(library.NAME), name)]
