"""How to key, read and write each type of generator object of Python and NumPy."""

from __future__ import annotations

import base64
import random
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np


@dataclass(frozen=True)
class Kind:
    """One type of generator. `pack` turns what `get` returns into JSON values, and `unpack` undoes it."""

    name: str
    type: type
    rekey: Callable[[Any, bytes], None]
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], None]
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


def to_text(data: bytes) -> str:
    """Text, because old releases of `torch.load(weights_only=True)` refuse bytes."""
    return base64.b64encode(data).decode("ascii")


def from_text(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _pack_python(state: tuple[int, tuple[int, ...], float | None]) -> list[object]:
    version, words, cached_normal = state
    return [version, to_text(np.array(words, "<u4").tobytes()), cached_normal]


def _unpack_python(packed: tuple[int, str, float | None]) -> object:
    version, words, cached_normal = packed
    return version, tuple(np.frombuffer(from_text(words), "<u4").tolist()), cached_normal


def _pack_numpy(state: object) -> object:
    if isinstance(state, np.ndarray):
        return [state.dtype.str, to_text(state.tobytes())]
    return {name: _pack_numpy(value) for name, value in state.items()} if isinstance(state, dict) else state


def _unpack_numpy(packed: object) -> object:
    if isinstance(packed, list):
        return np.frombuffer(from_text(packed[1]), packed[0]).copy()
    if isinstance(packed, dict):
        return {name: _unpack_numpy(value) for name, value in packed.items()}
    return packed


def _fresh_state(bits: np.random.BitGenerator, key: bytes) -> Any:
    return type(bits)(int.from_bytes(key, "little")).state


def _rekey_legacy(generator: np.random.RandomState, key: bytes) -> None:
    try:
        generator.seed(np.frombuffer(key, "<u4"))
    except TypeError:  # RandomState.seed works only on a Mersenne Twister
        generator.set_state(_fresh_state(generator._bit_generator, key))


def _set_legacy(generator: Any, state: Any) -> None:
    inner = state["state"]
    if state["bit_generator"] == "MT19937":
        # NumPy copies the words one at a time, three times as fast from a list as from an array.
        inner = {**inner, "key": inner["key"].tolist()}
    generator.set_state({**state, "state": inner})


PYTHON = Kind(
    "random.Random",
    random.Random,
    rekey=lambda generator, key: generator.seed(int.from_bytes(key, "little")),
    get=lambda generator: generator.getstate(),
    set=lambda generator, state: generator.setstate(state),
    pack=_pack_python,
    unpack=_unpack_python,
)

NUMPY_LEGACY = Kind(
    "numpy.random.RandomState",
    np.random.RandomState,
    rekey=_rekey_legacy,
    get=lambda generator: generator.get_state(legacy=False),
    set=_set_legacy,
    pack=_pack_numpy,
    unpack=_unpack_numpy,
)

NUMPY: Kind = Kind(
    "numpy.random.Generator",
    np.random.Generator,
    rekey=lambda generator, key: NUMPY.set(generator, _fresh_state(generator.bit_generator, key)),
    get=lambda generator: generator.bit_generator.state,
    set=lambda generator, state: setattr(generator.bit_generator, "state", state),
    pack=_pack_numpy,
    unpack=_unpack_numpy,
)
