"""A keyed shuffle that is read at any position in constant memory. Frozen, like the keys.

Only integer arithmetic is used, because NumPy and Python may change their own shuffles.

The shuffle reads 64-bit little-endian words from SHAKE128 of the key. Up to 65,536 items, it is the stable sort order
of one word per item. Above that it is a Feistel network on the bits of `size - 1`, repeated until the value is in
range. The low half has `bits // 2` bits. Its 8 rounds alternate, low half first, and XOR into one half the SplitMix64
finaliser of the other half plus the round's word.
"""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

#: Feistel networks are visibly biased on small domains, so up to this size the order is a sort.
_SORTED_UP_TO = 1 << 16
_ROUNDS = 8


def _words(key: bytes, count: int) -> Words:
    return np.frombuffer(hashlib.shake_128(key).digest(8 * count), "<u8")


def _mix(x: Words) -> Words:
    """The SplitMix64 finaliser (Steele, Lea and Flood, 2014)."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Permutation:
    """A permutation of `range(size)`."""

    def __init__(self, key: bytes, size: int) -> None:
        self._size = size
        self._table = np.argsort(_words(key, size), kind="stable") if size <= _SORTED_UP_TO else None
        self._round_keys = _words(key, _ROUNDS)

    def at(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._table is not None:
            return self._table[positions]
        # Cycle walking (Black and Rogaway, 2002): encrypt again until the value is in range.
        # The domain is under twice the size, so each round settles over half of what is left.
        values = self._encrypt(positions.astype(np.uint64))
        size = np.uint64(self._size)
        outside = np.flatnonzero(values >= size)
        while outside.size:
            values[outside] = self._encrypt(values[outside])
            outside = outside[values[outside] >= size]
        return values.astype(np.int64)

    def _encrypt(self, x: Words) -> Words:
        bits = (self._size - 1).bit_length()
        shift = np.uint64(bits // 2)
        low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
        low, high = x & low_mask, x >> shift
        for first, second in self._round_keys.reshape(-1, 2):
            low = low ^ (_mix(high + first) & low_mask)
            high = high ^ (_mix(low + second) & high_mask)
        joined: Words = (high << shift) | low
        return joined
