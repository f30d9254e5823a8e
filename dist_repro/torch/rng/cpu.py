"""Keys a torch generator object.

`manual_seed` uses only 32 bits on the CPU, where a million streams would collide about 116 times. So the
Mersenne Twister's 624 words are filled directly.
"""

from __future__ import annotations

import functools
import hashlib

import numpy as np
import torch

from dist_repro.errors import ReproError
from dist_repro.rng import keys

_WORDS = 624
_WORD = np.dtype("<u4")
#: In 64-bit units: the seed, two of counters, then one for each word.
_FIRST_WORD = 3


class _Form:
    """A freshly seeded state that is filled in again for each key."""

    def __init__(self, state: torch.Tensor) -> None:
        self._state = state
        self._numbers = state.numpy().view(np.uint64)
        self.words = self._numbers[_FIRST_WORD : _FIRST_WORD + _WORDS]

    def filled(self, key: bytes) -> torch.Tensor:
        self._numbers[0] = keys.integer(key, 63)
        self.words[:] = np.frombuffer(hashlib.shake_128(key).digest(4 * _WORDS), _WORD)
        return self._state


@functools.cache
def _form() -> _Form:
    """The state's layout is private to torch, so it is checked against NumPy's twister."""
    probe = torch.Generator().manual_seed(0)
    if len(state := probe.get_state()) == 5056:
        form = _Form(state)
        probe.set_state(form.filled(bytes(32)))
        reference = np.random.MT19937(0)
        reference.state = {"bit_generator": "MT19937", "state": {"key": form.words.astype(np.uint32), "pos": _WORDS}}
        drawn = torch.rand(_WORDS, generator=probe, dtype=torch.float32, device="cpu").numpy() * 2**24
        if np.array_equal(drawn, reference.random_raw(_WORDS) % 2**24):
            return form
    raise ReproError(
        f"torch {torch.__version__} lays out its CPU generator in a way that dist_repro does not know. "
        "Upgrade dist_repro, or use an earlier torch."
    )


def rekey(generator: torch.Generator, key: bytes) -> None:
    if generator is torch.default_generator or generator.device.type == "cpu":
        generator.set_state(_form().filled(key))
    else:
        generator.manual_seed(keys.integer(key, 63))
