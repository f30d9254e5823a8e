import hashlib
from collections import Counter

import numpy as np
import pytest

from dist_repro.rng.keys import key
from dist_repro.rng.permutation import Permutation


def order(size, positions=None, name=0):
    return Permutation(key(name), size).at(np.arange(size) if positions is None else np.array(positions)).tolist()


def reference(size, position):
    """The shuffle as the docstring of rng/permutation.py describes it, in Python integers."""

    def words(count):
        raw = hashlib.shake_128(key(0)).digest(8 * count)
        return [int.from_bytes(raw[i : i + 8], "little") for i in range(0, len(raw), 8)]

    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    if size <= 2**16:
        return sorted(range(size), key=words(size).__getitem__)[position]
    bits = (size - 1).bit_length()
    while True:
        high, low = divmod(position, 2 ** (bits // 2))
        for index, word in enumerate(words(8)):
            if index % 2:
                high ^= mix(low + word) % 2 ** (bits - bits // 2)
            else:
                low ^= mix(high + word) % 2 ** (bits // 2)
        position = high * 2 ** (bits // 2) + low
        if position < size:
            return position


@pytest.mark.parametrize("size", [0, 1, 2, 3, 255, 256, 65535, 65536, 65537, 131071, 131072, 131073])
def test_it_is_a_permutation(size):
    assert sorted(order(size)) == list(range(size))


def test_frozen_vectors():
    seen = {size: order(size, [0, 1, size - 1]) for size in (10, 65536, 65537, 131072, 10**9, 2**62 + 1)}
    assert seen == {size: [reference(size, position) for position in (0, 1, size - 1)] for size in seen}
    assert seen == {
        10: [4, 5, 6],
        65536: [35710, 12996, 32659],
        65537: [19893, 35446, 19425],
        131072: [19893, 100083, 99535],
        1000000000: [27236067, 744835753, 395510258],
        4611686018427387905: [2464141713396072252, 2111456730955452168, 4529271199026414990],
    }


def test_small_orders_are_uniform():
    counts = Counter(tuple(order(4, name=name)) for name in range(12000))
    assert len(counts) == 24
    assert sum((count - 500) ** 2 / 500 for count in counts.values()) < 50  # chi-square, p = 0.001


def test_neighbours_in_a_large_order_are_unrelated():
    buckets = np.array(order(100_000)) // 10_000
    counts = np.bincount(buckets[:-1] * 10 + buckets[1:])
    assert ((counts - 1000) ** 2 / 1000).sum() < 127  # chi-square, p = 0.001
