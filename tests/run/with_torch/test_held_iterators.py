"""A stock loader's iterator in an attribute starts over at a resume, which stops unless that changes nothing."""

from contextlib import suppress

import pytest
import torch
from torch.utils import data

import dist_repro
from dist_repro import ReproError, Run
from tests.torch.training import Stop


def cycle(loader):
    while True:
        yield from loader


class Source:
    def __init__(self, make):
        self.make, self.batches = make, None

    def take(self):
        self.batches = self.batches or self.make(data.DataLoader(range(9)))
        return next(self.batches).item()


class Layer(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.batches = iter(data.DataLoader(range(9)))

    def take(self):
        return next(self.batches).item()


def train(path, make, stop=None, *, renews=False, **options):
    dist_repro.init(1)
    source, seen = make(), []
    state = {"seen": seen, **({"model": torch.nn.Sequential(source)} if isinstance(source, Layer) else {})}
    run = Run(path, state, save_every=1, **options)
    run.resume()
    with suppress(Stop):
        for _ in run.epochs(2):
            if renews:
                source.batches = iter(data.DataLoader(range(9)))
            for _ in run.steps(range(3)):
                if run.steps_done == stop:
                    raise Stop
                seen.append(source.take())
            run.save()
            if run.steps_done == stop:
                raise Stop
    return seen


@pytest.mark.parametrize("make", [lambda: Source(iter), lambda: Source(cycle), Layer])
@pytest.mark.parametrize("stop", [2, 3])
def test_it_stops_the_resume(tmp_path, make, stop):
    train(tmp_path, make, stop)
    for _ in range(2):
        with pytest.raises(ReproError, match=r"\.batches is a \w+, which has started over"):
            train(tmp_path, make)


def test_one_that_each_epoch_makes_anew_goes_on_from_an_epochs_end(tmp_path):
    train(tmp_path / "end", Layer, 3, renews=True)
    assert train(tmp_path / "end", Layer, renews=True) == [0, 1, 2] * 2
    train(tmp_path / "middle", Layer, 2, renews=True)
    with pytest.raises(ReproError, match="started over"):
        train(tmp_path / "middle", Layer, renews=True)


def test_one_that_is_exempt_is_the_launchs(tmp_path):
    train(tmp_path, Layer, 2, exempt=["batches"])
    assert train(tmp_path, Layer, exempt=["batches"]) == [0, 1, 0, 1, 2, 3]
