"""Keys a torch generator object.

`manual_seed` uses only 32 bits on the CPU, where a million streams would collide about 116 times. So the
Mersenne Twister's 624 words are filled directly.
"""

from __future__ import annotations

import functools
import hashlib

import numpy as np
import torch
from numpy.typing import NDArray

from dist_repro.errors import ReproError
from dist_repro.rng import keys

_WORDS = 624
#: In 64-bit units: the seed, two of counters, then one for each word.
_FIRST_WORD = 3


def _fill(template: NDArray[np.uint64], key: bytes) -> NDArray[np.uint64]:
    state = template.copy()
    state[0] = keys.integer(key, 63)
    state[_FIRST_WORD : _FIRST_WORD + _WORDS] = np.frombuffer(hashlib.shake_128(key).digest(4 * _WORDS), "<u4")
    return state


@functools.cache
def _template() -> NDArray[np.uint64]:
    """A freshly seeded state. Its layout is private to torch, so it is checked against NumPy's twister."""
    probe = torch.Generator().manual_seed(0)
    raw = probe.get_state().numpy()
    if raw.size == 5056:
        template = raw.view(np.uint64)
        state = _fill(template, bytes(32))
        probe.set_state(torch.from_numpy(state.view(np.uint8)))
        reference = np.random.MT19937(0)
        words = state[_FIRST_WORD : _FIRST_WORD + _WORDS].astype(np.uint32)
        reference.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": _WORDS}}
        drawn = torch.rand(_WORDS, generator=probe, dtype=torch.float32, device="cpu").numpy() * 2**24
        if np.array_equal(drawn, reference.random_raw(_WORDS) % 2**24):
            return template
    raise ReproError(
        f"torch {torch.__version__} lays out its CPU generator in a way that dist_repro does not know. "
        "Upgrade dist_repro, or use an earlier torch."
    )


def rekey(generator: torch.Generator, key: bytes) -> None:
    if generator.device.type == "cpu":
        generator.set_state(torch.from_numpy(_fill(_template(), key).view(np.uint8)))
    else:
        generator.manual_seed(keys.integer(key, 63))
