import collections
import enum
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from dist_repro import ReproError
from dist_repro.checkpoint import blobs, tree_diff
from dist_repro.checkpoint.encoding import Decoder, Encoder

hashable = st.one_of(st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.floats(allow_nan=False))
arrays = npst.arrays(npst.scalar_dtypes() | npst.unicode_string_dtypes(), npst.array_shapes(min_dims=0, min_side=0))
leaves = st.one_of(
    hashable,
    st.floats(),
    st.complex_numbers(),
    st.integers(min_value=2**80),
    arrays,
    arrays.map(np.transpose),
    npst.scalar_dtypes().flatmap(npst.from_dtype),
    st.frozensets(hashable),
    st.sets(hashable),
    st.sampled_from([range(2, 9, 3), Path("a b/é"), bytearray(b"x"), collections.Counter({3: 1}), np.str_("")]),
)
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.lists(inner).map(lambda items: collections.deque(items, 5)),
        st.dictionaries(hashable | st.just("$"), inner),
        st.dictionaries(hashable, inner).map(collections.OrderedDict),
        st.dictionaries(hashable, inner).map(lambda items: collections.defaultdict(list, items)),
    ),
    max_leaves=8,
)


def round_trip(value):
    encoder = Encoder()
    text = json.dumps(encoder.encode(value, "value"), allow_nan=False)
    return Decoder(blobs.parse(b"".join(blobs.serialize(encoder.blobs)))).decode(json.loads(text))


def exactly(value):
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), [exactly(pair) for pair in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), getattr(value, "maxlen", None), [exactly(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return type(value), sorted(map(repr, value))
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.flags.f_contiguous, value.tobytes()
    return pickle.dumps(value)


@settings(max_examples=400)
@given(values)
def test_values_come_back_with_their_types_and_bits(value):
    assert exactly(round_trip(value)) == exactly(value)


def test_equal_arrays_are_stored_once_and_come_back_apart():
    encoder = Encoder()
    encoder.encode([np.zeros(3), np.zeros(3)], "value")
    assert len(encoder.blobs) == 1
    first, second = round_trip([np.zeros(3), np.zeros(3)])
    first += 1
    assert not second.any()


@pytest.mark.parametrize(
    "value",
    [print, object(), collections.namedtuple("Pair", "a")(1), enum.IntEnum("Level", "low").low, np.array([None])],
)
def test_what_cannot_be_stored_is_refused_with_its_path(value):
    with pytest.raises(ReproError, match=r"value\['a'\]\[1\] is a .* cannot store"):
        Encoder().encode({"a": [0, value]}, "value")


def test_a_cycle_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ReproError, match="contains itself"):
        Encoder().encode(loop, "value")


trees = st.recursive(
    st.sampled_from([0, 1, 1.0, True, 0.0, -0.0, "a", None]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
)


@settings(max_examples=300)
@given(trees, trees)
def test_a_patch_gives_the_other_tree(base, tree):
    before = json.dumps(base)
    patched = tree_diff.apply(base, json.loads(json.dumps(list(tree_diff.diff(base, tree)))))
    assert json.dumps(patched, sort_keys=True) == json.dumps(tree, sort_keys=True)
    assert json.dumps(base) == before
