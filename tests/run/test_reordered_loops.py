"""A list that is shuffled anew after a resume stops the resume, even if the resume has no step to repeat."""

import warnings

import numpy as np
import pytest

import dist_repro
from dist_repro import ReproError, ReproWarning


def train(path, order, stop=None, wrap=lambda items: items, **options):
    dist_repro.init(1)
    seen = []
    run = dist_repro.Run(path, {"seen": seen}, save_every=4)
    run.resume(**options)
    for item in run.steps(wrap(order())):
        if run.steps_done == stop:
            break
        seen.append(repr(item))
    return seen


def shuffled():
    return np.random.permutation(100).tolist()


def seeded():
    return np.random.default_rng(dist_repro.derive_seed("order", 0)).permutation(100).tolist()


@pytest.mark.parametrize("wrap", [list, np.array, enumerate])
def test_another_order_stops_the_resume(tmp_path, wrap):
    train(tmp_path, shuffled, 4, wrap)
    with pytest.raises(ReproError, match="another order of them"):
        train(tmp_path, shuffled, None, wrap)


def test_the_advice_works_and_an_inexact_resume_is_quiet(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ReproWarning)
        train(tmp_path / "seeded", seeded, 4)
        assert train(tmp_path / "seeded", seeded) == train(tmp_path / "straight", seeded)
        train(tmp_path / "shuffled", shuffled, 4)
        train(tmp_path / "shuffled", shuffled, exact=False)
