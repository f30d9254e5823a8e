import albumentations
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import dist_repro
from dist_repro import ReproError
from tests.torch.datasets import Draws, drawn, rows, wrapped_worker_init


def test_no_draw_repeats_across_workers_ranks_or_epochs(three):
    def case(worker_init):
        dist_repro.init(1)
        loader = DataLoader(Draws(8), num_workers=4, worker_init_fn=worker_init, multiprocessing_context="fork")
        return drawn(rows(loader) + rows(loader))

    results = three.run(case, dist_repro.worker_init)
    assert len({value for values in results for value in values}) == 3 * 2 * 8 * 6
    assert three.run(case, dist_repro.worker_init) == results
    control = three.run(case, None)[0]
    assert len(set(control)) < len(control)


@pytest.mark.slow
def test_every_start_method_gives_the_same_draws():
    def case(method, worker_init):
        dist_repro.init(1)
        return rows(DataLoader(Draws(2), num_workers=1, worker_init_fn=worker_init, multiprocessing_context=method))

    forked = case("fork", dist_repro.worker_init)
    assert forked == case("spawn", wrapped_worker_init) == case("forkserver", dist_repro.worker_init)


class Albumented(Dataset):
    def __init__(self):
        self.transform = albumentations.Compose([albumentations.GaussNoise(p=1), albumentations.HorizontalFlip()])

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(image=np.full((8, 8, 3), 128, np.uint8))["image"].tobytes()


@pytest.mark.parametrize("make", [DataLoader, dist_repro.torch.DataLoader])
def test_an_unseeded_albumentations_compose(make):
    def images(make, **options):
        dist_repro.init(1)
        loader = make(Albumented(), num_workers=2, **options)
        return [image for _ in range(2) for (image,) in loader]

    first = images(make, worker_init_fn=dist_repro.worker_init)
    assert len(set(first)) == 8
    assert images(make, worker_init_fn=dist_repro.worker_init) == first
    assert images(DataLoader) != images(DataLoader)


def test_a_torch_generator_is_keyed_and_an_exempt_one_is_not():
    class Two(Dataset):
        dist_repro_exempt = ("fixed",)

        def __init__(self):
            self.keyed, self.fixed = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return torch.cat([torch.rand(1, generator=self.keyed), torch.rand(1, generator=self.fixed)])

    dist_repro.init(1)
    first, second = rows(DataLoader(Two(), num_workers=2, worker_init_fn=dist_repro.worker_init))
    assert first[0] != second[0]
    assert first[1] == second[1]


def test_outside_a_worker_it_says_how_to_pass_it():
    dist_repro.init(1)
    with pytest.raises(ReproError, match="without calling it"):
        dist_repro.worker_init(0)
