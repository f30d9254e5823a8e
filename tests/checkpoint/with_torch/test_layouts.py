"""Kernels choose their order of sums by strides and alignment, so a slice must come back as a slice."""

import random

import numpy as np
import pytest
import torch

import dist_repro
from dist_repro.checkpoint.encoding import copy_of
from tests.harness.device import DEVICE
from tests.run.with_torch.test_replaced_data import go_back, in_a_variable, in_an_attribute, launch
from tests.torch.training import bits

SIZES = [[5000, 70_000], [7, 64, 333], [5, 32, 70], [3, 8, 24]]


def views(device, count):
    choose = random.Random(0)
    for _ in range(count):
        axes = choose.choice([1, 2, 2, 3, 4])
        shape = [choose.choice(SIZES[axes - 1]) for _ in range(axes)]
        x = torch.randn(shape, device=device, dtype=choose.choice([torch.float32, torch.bfloat16]))
        x = x.permute(choose.sample(range(axes), axes))
        cuts = [[slice(None), slice(1, None), slice(n // 2 + 1), slice(None, None, 2), slice(2)] for n in x.shape]
        cut = x[tuple(map(choose.choice, cuts))]
        yield choose.choice([cut, cut, cut, x[:1].expand(x.shape), x[..., :99].unfold(-1, 3, 2)])


def results(x):
    weights = torch.arange(x.shape[-1] * 9, device=x.device).sin().to(x.dtype).view(-1, 9)
    return bits([x, x.sum(), x.sum(0), x.sum(-1), x.norm(), x.sigmoid(), x @ weights, x @ weights[:, 0].clone()])


def test_any_view_computes_as_before(count=60):
    dist_repro.init(1)
    cases = [(view, results(view)) for view in views(DEVICE, count)]
    assert [view.stride() for view, expected in cases if results(copy_of(view)) != expected] == []
    assert any(results(view.clone()) != expected for view, expected in cases)


def test_many_rows_keep_their_offsets():
    rows = [torch.Generator(), *torch.randn(300, 33, device=DEVICE)]  # the generator has them packed
    copies = copy_of(rows)[1:]
    assert bits(copies) == bits(rows[1:])
    assert [row.data_ptr() % 64 for row in copies] == [row.data_ptr() % 64 for row in rows[1:]]


def test_a_column_does_not_take_the_memory_of_its_matrix():
    column = torch.randn(1000, 1000)[:, 5]
    assert copy_of(column).untyped_storage().nbytes() <= 5 * column.nbytes + 64


def total(memory):
    return [float(memory.sum()), float(memory.var())]


SLICES = {
    "a window": lambda _, step: torch.randn(32, 9, 64)[:, -7:],
    "an expanded row": lambda _, step: torch.randn(64).expand(999, 64),
    "NumPy's window": lambda _, step: np.random.rand(200, 99).astype("float32")[:, 3:90],
    "NumPy's broadcast": lambda _, step: np.broadcast_to(np.random.rand(99), (200, 99)),
    "a reversed array": lambda _, step: np.random.rand(9, 999)[::-1, ::-2],
}


@pytest.mark.parametrize("train", [in_a_variable, in_an_attribute])
@pytest.mark.parametrize("name", SLICES)
def test_a_resume_with_no_step_to_repeat(tmp_path, train, name):
    case = lambda: torch.zeros(2), SLICES[name], total
    straight = launch(train, tmp_path, *case)
    for step in (4, 3, 2, 1):
        go_back(tmp_path, step)
        assert launch(train, tmp_path, *case) == straight


def test_load_gives_dense_tensors(tmp_path):
    dist_repro.init(1)
    with dist_repro.Run(tmp_path, {"kept": {"window": (window := torch.randn(4, 9)[:, 2:5])}}) as run:
        run.save()
    loaded = dist_repro.load(tmp_path)["kept"]["window"]
    assert loaded.is_contiguous() and torch.equal(loaded, window)


def test_replicas_may_lie_differently(three, tmp_path):
    def case():
        job = dist_repro.init(1)
        kept = {"ones": torch.ones(99)[job.rank :: job.rank + 1][:9]}
        with dist_repro.Run(tmp_path, {"kept": kept}, save_every=1) as run:
            run.resume()
            for _ in run.steps(run.steps_done + 2):
                kept["ones"] += 1
        return kept["ones"].tolist()

    assert [three.run(case), three.run(case)] == [[[3.0] * 9] * 3, [[5.0] * 9] * 3]
