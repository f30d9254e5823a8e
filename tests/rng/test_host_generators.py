"""Python's and NumPy's global generators are copied as bytes. That must equal what their own calls do."""

import hashlib
import random

import numpy as np
import pytest

import dist_repro
from dist_repro.rng import host_generators
from dist_repro.rng.keys import key


@pytest.fixture(params=["as bytes", "with an unknown layout"], autouse=True)
def layout(request, monkeypatch):
    assert host_generators._python_window() and host_generators._spare_offset()
    host_generators._numpy_windows.cache_clear()
    if request.param != "as bytes":
        monkeypatch.setattr(host_generators, "_python_window", lambda: None)
        monkeypatch.setattr(host_generators, "_spare_offset", lambda: None)
    yield
    host_generators._numpy_windows.cache_clear()


def states():
    return random.getstate(), repr(np.random.get_state(legacy=False)), np.random.get_state()[1].tobytes()


def draw():
    """Each leaves a spare normal sample behind, or uses it up."""
    return random.gauss(0, 1), np.random.randn()


def test_keying_numpy_fills_its_state_and_drops_the_spare_sample():
    reference = np.random.RandomState()
    reference.set_state(("MT19937", np.frombuffer(hashlib.shake_128(key(1)).digest(2496), "<u4"), 624))
    np.random.seed(0)
    draw()
    host_generators.NUMPY.rekey(key(1), None)
    assert np.random.randn(3).tobytes() == reference.randn(3).tobytes()


@pytest.mark.parametrize("before", [0, 1, 700])
@pytest.mark.parametrize("inside", [1, 2, 701])
def test_draws_are_undone(before, inside):
    random.seed(0), np.random.seed(0)
    for _ in range(before):
        draw()
    start = states()
    with dist_repro.isolate_rng():
        drawn = [draw() for _ in range(inside)]
        assert states() != start
    assert states() == start and [draw() for _ in range(inside)] == drawn


@pytest.mark.parametrize("library", [host_generators.PYTHON, host_generators.NUMPY])
def test_the_position_moves_with_each_draw(library):
    seen = set()
    for _ in range(700):
        seen.add(library.position(None))
        random.random(), np.random.rand()
    assert len(seen) == 700


def test_another_bit_generator_is_followed_and_undone():
    start = states()
    with dist_repro.isolate_rng():
        np.random.set_bit_generator(np.random.PCG64(1))
        with dist_repro.isolate_rng():
            drawn = draw()
        assert draw() == drawn
    assert states() == start
