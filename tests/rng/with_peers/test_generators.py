"""The global generators of OpenCV and numba."""

import cv2
import numba
import numpy as np
import pytest
import torch

import dist_repro
from dist_repro.torch import DataLoader

DRAWS = {
    "cv2": lambda: cv2.randn(np.zeros(1), 0, 1).item(),
    "numba": numba.njit(lambda: np.random.random()),
}


class Noise:
    def __init__(self, name):
        self.name = name

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return DRAWS[self.name]()


def epochs(make, name, **options):
    dist_repro.init(1)
    loader = make(Noise(name), **options)
    return [value.item() for _ in range(2) for value in loader]


@pytest.mark.parametrize("name", DRAWS)
def test_in_loaders(name):
    ours = epochs(DataLoader, name)
    assert ours == epochs(DataLoader, name, num_workers=2) and len(set(ours)) == 12
    stock = [
        epochs(torch.utils.data.DataLoader, name, num_workers=2, worker_init_fn=dist_repro.worker_init) for _ in "ab"
    ]
    assert stock[0] == stock[1] and len(set(stock[0])) == 12
    control = [epochs(torch.utils.data.DataLoader, name, num_workers=2) for _ in "ab"]
    assert control[0] != control[1] or len(set(control[0])) < 12


@pytest.mark.parametrize("name", DRAWS)
def test_in_steps_and_in_saved_state(tmp_path, name):
    def steps():
        dist_repro.init(1)
        run = dist_repro.Run(tmp_path, {}, save_every=3)
        run.resume()
        return [DRAWS[name]() for _ in run.steps(5)]

    assert steps()[3:] == steps()
    state = dist_repro.get_rng_state()
    assert state == dist_repro.get_rng_state()
    drawn = DRAWS[name]()
    dist_repro.set_rng_state(state)
    assert DRAWS[name]() == drawn != DRAWS[name]()
