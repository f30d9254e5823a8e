"""Keys NumPy's global generator by filling its state.

`numpy.random.seed` checks its argument with array operations, which after a training step has emptied the
processor's caches take longer than all the rest of keying Python and NumPy.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from typing import Any

import numpy as np

_WORDS = 624
#: After the words comes the position, which says that none of them has been used.
_POSITION = _WORDS.to_bytes(4, "little")


def _fill(twister: Any, words: bytes) -> None:
    ctypes.memmove(twister.ctypes.state_address, words + _POSITION, 4 * _WORDS + 4)


@functools.cache
def _layout_is_known() -> bool:
    probe: Any = np.random.MT19937(0)
    state = probe.state["state"]
    expected = state["key"].tobytes() + int(state["pos"]).to_bytes(4, "little")
    return sys.byteorder == "little" and ctypes.string_at(probe.ctypes.state_address, len(expected)) == expected


def rekey(key: bytes) -> None:
    module: Any = np.random  # its type stubs lack these two functions
    bits = module.get_bit_generator()
    if type(bits) is not np.random.MT19937:  # the user has installed another
        np.random.seed(np.frombuffer(key, "<u4"))
        return
    words = hashlib.shake_128(key).digest(4 * _WORDS)
    if _layout_is_known():
        _fill(bits, words)
        module.set_bit_generator(bits)  # drops a cached normal sample
    else:
        np.random.set_state(("MT19937", np.frombuffer(words, "<u4"), _WORDS, 0, 0.0))


def position() -> bytes:
    """All words change together, so two of them stand for the rest."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined,unused-ignore]
    if type(bits) is np.random.MT19937 and _layout_is_known():
        return ctypes.string_at(bits.ctypes.state_address + 4 * _WORDS - 8, 12)
    return repr(bits.state).encode()
