"""The frozen derivation. A changed vector here changes every user's results."""

import hashlib
import random
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dist_repro
from dist_repro import ReproError
from dist_repro.rng.keys import branch, key


def test_the_encoding_is_the_documented_one():
    spelled_out = b"".join(
        tag + struct.pack("<Q", len(data)) + data
        for tag, data in [(b"i", b"4d2"), (b"s", "é".encode()), (b"i", b"-1"), (b"b", b"\0")]
    )
    assert key(1234, "é", -1, b"\0") == hashlib.blake2b(spelled_out, digest_size=32, person=b"dist_repro/1").digest()


def test_frozen_vectors(tmp_path):
    def draws():
        return random.getrandbits(32), int(np.random.randint(2**32, dtype=np.uint32))

    dist_repro.init(1234)
    seen = {"init": draws(), "derive": dist_repro.derive_seed("a", 1), "32": dist_repro.derive_seed("a", 1, bits=32)}
    with dist_repro.shared("setup"):
        seen["shared"] = draws()
    for step in dist_repro.Run(tmp_path, {}).steps(2):
        seen[f"step {step}"] = draws()
    assert seen == {
        "init": (1898778760, 3478504050),
        "derive": 1998884108305964199,
        "32": 2260737191,
        "shared": (2993035806, 100155708),
        "step 0": (4066689226, 3830337431),
        "step 1": (3515602084, 4223004031),
    }


def test_paths_that_other_schemes_confuse_differ():
    paths = [(1,), (1, 0), (1, 0, 0, 0), (2**32, 7), (0, 1, 7), ("1",), (b"1",), ("ab", "c"), ("a", "bc"), (-1,), ()]
    assert len({key(*path) for path in paths}) == len(paths)


def test_derive_seed_is_pure_and_fits_other_libraries():
    dist_repro.init(5)
    first = dist_repro.derive_seed("split", np.int64(3))
    random.random()
    assert dist_repro.derive_seed("split", 3) == first < 2**63
    assert dist_repro.derive_seed("split", 3, bits=32) == first % 2**32
    dist_repro.init(6)
    assert dist_repro.derive_seed("split", 3) != first


@pytest.mark.parametrize("part", [1.5, None, True, ("a",)])
def test_derive_seed_refuses_other_parts(part):
    dist_repro.init(5)
    with pytest.raises(ReproError, match="integers, strings or bytes"):
        dist_repro.derive_seed(part)


@given(st.binary(min_size=32, max_size=32), st.lists(st.text(), max_size=3))
def test_a_branch_is_a_key(stream, names):
    assert branch(stream, *names) == key(stream, *names)
