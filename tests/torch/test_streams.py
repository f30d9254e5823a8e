import functools
import hashlib
import io
import random

import numpy as np
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from dist_repro import ReproError
from dist_repro.rng.keys import key
from dist_repro.torch.generators import rekey_generator
from tests.torch.training import bits, draws


def test_frozen_vector():
    dist_repro.init(1234)
    drawn = (torch.rand(3) * 2**24).long().tolist()
    twister = random.Random()
    words = np.frombuffer(hashlib.shake_128(key(key(1234, "init", 0), "torch")).digest(2496), "<u4")
    twister.setstate((3, (*words.tolist(), 624), None))
    assert drawn == [twister.getrandbits(32) % 2**24 for _ in range(3)] == [10387635, 1232954, 7909042]


@pytest.mark.only_in("torch")
@pytest.mark.slow
def test_no_two_of_300_000_streams_coincide():
    generator, out = torch.Generator(), torch.zeros(2, dtype=torch.int64)
    seen, narrow = set(), set()
    for rank in range(100):
        for worker in range(10):
            for step in range(300):
                stream = key(1234, "worker", rank, worker, step)
                rekey_generator(generator, stream)
                seen.add(tuple(out.random_(generator=generator).tolist()))
                narrow.add(stream[:4])
    assert len(seen) == 300_000
    assert len(narrow) < 300_000  # the control: all that torch.manual_seed would have used


def test_ranks_have_their_own_streams_unless_asked(three):
    def first_draws(per_rank):
        dist_repro.init(1, per_rank=per_rank)
        return draws(), dist_repro.derive_seed("x")

    results = three.run(first_draws, True)
    assert results == three.run(first_draws, True)
    assert len({value for drawn, _ in results for value in drawn}) == 9
    assert len({derived for _, derived in results}) == 1
    assert len(set(three.run(first_draws, False))) == 1


@pytest.mark.parametrize("per_rank", [True, False])
def test_masks_differ_and_initial_weights_match(three, tmp_path, per_rank):
    def case():
        dist_repro.init(1, per_rank=per_rank)
        with dist_repro.shared("setup"):
            net = torch.nn.Linear(4, 4)
        weights = bits(net)
        with dist_repro.Run(tmp_path, {"model": DistributedDataParallel(net)}).step():
            return weights, bits(torch.nn.functional.dropout(torch.ones(64)))

    weights, masks = zip(*three.run(case))
    assert weights[0] == weights[1] == weights[2]
    assert len(set(masks)) == 3


def test_shared_noise_beside_private_dropout_also_after_a_resume(three, tmp_path):
    def case():
        rank = dist_repro.init(1).rank
        run = dist_repro.Run(tmp_path, {}, save_every=3)
        run.resume()
        seen = []
        for _ in run.steps(5):
            for _ in range(2):
                with dist_repro.shared("noise"):
                    common = draws()
                with dist_repro.shared("pair", group=rank // 2):
                    paired = draws()
                seen.append((common, paired, draws()))
        return seen

    straight = three.run(case)
    assert three.run(case) == straight
    common, paired, own = zip(*(zip(*seen) for seen in straight))
    assert common[0] == common[1] == common[2] and len(set(common[0])) == 10
    assert paired[0] == paired[1] and not set(paired[0]) & set(paired[2])
    assert len({drawn for by_rank in own for drawn in by_rank}) == 30


@pytest.mark.parametrize("block", [functools.partial(dist_repro.shared, "a"), dist_repro.isolate_rng])
def test_the_outer_stream_comes_back_even_after_an_exception(block):
    def cached_normals():
        return random.gauss(0, 1), np.random.randn(), torch.randn(1).item()

    dist_repro.init(1)
    cached_normals()
    expected = cached_normals(), draws()
    dist_repro.init(1)
    cached_normals()
    with pytest.raises(KeyError), block():
        cached_normals(), draws()
        raise KeyError
    assert (cached_normals(), draws()) == expected


def test_isolate_rng_as_a_decorator_and_disabled():
    isolated = dist_repro.isolate_rng()(draws)
    assert isolated() == isolated() == draws()
    disabled = dist_repro.isolate_rng(enabled=False)(draws)
    assert disabled() != disabled()


def through_torch_save(value):
    file = io.BytesIO()
    torch.save({"rng": value}, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="meta")["rng"]


def test_gathered_state_survives_torch_load(three):
    def case():
        dist_repro.init(2**63)
        np.random.randn()
        state = through_torch_save(dist_repro.gather_rng_state())
        expected = draws(), np.random.randn()
        dist_repro.init(2**63)
        dist_repro.restore_rng_state(state)
        assert (draws(), np.random.randn()) == expected
        return state, expected

    states, expected = zip(*three.run(case))
    assert states[0] == states[1] == states[2]
    assert len(set(expected)) == 3
    dist_repro.init(2**63)
    with pytest.raises(ReproError, match="gathered on 3 ranks, and this run has 1"):
        dist_repro.restore_rng_state(states[0])
    dist_repro.init(5)
    with pytest.raises(ReproError, match="this run has seed 5"):
        dist_repro.restore_rng_state(states[0])


def test_one_process_alone_needs_no_init():
    state = through_torch_save(dist_repro.get_rng_state())
    expected = draws()
    dist_repro.set_rng_state(state)
    assert draws() == expected


def test_a_bad_state_changes_nothing():
    broken = dist_repro.get_rng_state()
    broken["libraries"]["python"][1] = "AAAA"
    draws()
    before = dist_repro.get_rng_state()
    for state, message in [(broken, "damaged"), (torch.get_rng_state(), "not a value from get_rng_state")]:
        with pytest.raises(ReproError, match=message):
            dist_repro.set_rng_state(state)
    assert dist_repro.get_rng_state() == before
