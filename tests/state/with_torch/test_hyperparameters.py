"""A resume tells of settings and data that are not those of the saved run."""

import collections

import numpy as np
import pytest
import torch
from torch import optim

import dist_repro
from dist_repro import ReproWarning, Run
from dist_repro.startup import provenance
from dist_repro.torch import DataLoader


def train(path, steps, lr=0.1, horizon=4, **options):
    dist_repro.init(1)
    optimizer = optim.SGD([torch.zeros(1, requires_grad=True)], lr)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, horizon)
    run = Run(path, {"optimizer": optimizer, "schedule": schedule})
    run.resume(**options)
    for _ in run.steps(steps):
        optimizer.step()
        schedule.step()
    run.save()
    return optimizer.param_groups[0]["lr"], schedule.T_max


@pytest.mark.parametrize(("change", "message"), [({"lr": 0.4}, "was 0.1 and is 0.4"), ({"horizon": 8}, "T_max was 4")])
def test_a_replaced_one_is_told_at_every_resume(tmp_path, change, message):
    saved = train(tmp_path, 2)
    for _ in range(2):
        with pytest.warns(ReproWarning, match=f"{message}.*new_hyperparameters=True"):
            assert train(tmp_path, 2, **change) == saved
    assert train(tmp_path, 3) == train(tmp_path / "straight", 3)


def test_new_ones_can_be_kept(tmp_path):
    train(tmp_path / "a", 2)
    assert train(tmp_path / "a", 3, lr=0.4, new_hyperparameters=True) == train(tmp_path / "b", 3, lr=0.4)
    assert train(tmp_path / "a", 3, lr=0.4, horizon=8, new_hyperparameters=True)[1] == 8
    assert train(tmp_path / "a", 4, lr=0.4, horizon=8)[1] == 8


class Folder:
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        raise AssertionError("No sample may be read for a fingerprint")


NAMES = [f"/mnt/a/{number}.png" for number in range(999)]


def save(path, names, **options):
    dist_repro.init(1)
    run = Run(path, {"loader": DataLoader(torch.utils.data.ConcatDataset([Folder(names)]))})
    run.resume(**options)
    run.save()


@pytest.mark.parametrize("other", [NAMES[::-1], np.arange(999), torch.arange(999)])
def test_changed_data_is_refused_and_moved_data_is_not(tmp_path, other):
    save(tmp_path, NAMES)
    save(tmp_path, [name.replace("/mnt/a", "/scratch") for name in NAMES])
    with pytest.raises(dist_repro.ReproError, match=r"the data of state\['loader'\]"):
        save(tmp_path, other)
    save(tmp_path, NAMES, exact=False)


class Encoded(Folder):
    def __init__(self, encodings):
        self.encodings = encodings

    def __len__(self):
        return 999


GROUPED = [
    lambda column: torch.utils.data.TensorDataset(torch.zeros(999), column),
    lambda column: torch.utils.data.Subset(torch.utils.data.TensorDataset(column), range(500)),
    lambda column: Encoded({"ids": column}),
    lambda column: Encoded(collections.UserDict(ids=column.tolist())),
]


@pytest.mark.parametrize("make", GROUPED)
def test_changed_columns_of_a_tuple_or_a_dict_are_refused(tmp_path, make):
    def launch(column):
        dist_repro.init(1)
        run = Run(tmp_path, {"loader": DataLoader(make(column))})
        run.resume()
        run.save()

    launch(torch.arange(999))
    launch(torch.arange(999))
    with pytest.raises(dist_repro.ReproError, match=r"the data of state\['loader'\]"):
        launch(torch.arange(999) + 1)


def test_a_fingerprint_of_format_2_matches_one_that_also_has_grouped_columns():
    then, now, other = ({"data": {"loader": one}} for one in ("a1", "a1+b2", "c3+b2"))
    assert not provenance.changes(then, now) and provenance.changes(then, other)


def test_ranks_compare_their_data(three, tmp_path):
    def case():
        save(tmp_path, NAMES[::-1] if torch.distributed.get_rank() == 2 else NAMES)

    assert "another order of files, on rank 2" in three.refusal(case)
