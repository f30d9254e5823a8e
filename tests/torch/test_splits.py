"""Held-out rows stay held out, on every rank and in every launch."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import random_split  # by name and before `init`, as scripts do

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.torch import DataLoader


def held_out(**options):
    return random_split(range(40), [30, 10], **options)[1].indices


def test_all_ranks_split_as_one_process_does_and_keep_their_own_streams(three):
    def script():
        dist_repro.init(3)
        with dist_repro.isolate_rng():
            stock = torch.randperm(40).tolist()[30:], torch.rand(2).tolist()
        first, later = held_out(), torch.rand(2).tolist()
        torch.rand(dist_repro.current().rank)
        return first, held_out(), later, stock

    firsts, seconds, laters, stocks = zip(*three.run(script))
    assert firsts == (script()[0],) * 3 == (stocks[0][0],) * 3 and stocks[0][0] != stocks[1][0]
    assert seconds == (seconds[0],) * 3 and seconds != firsts
    assert list(laters) == [later for _, later in stocks] and laters[0] != laters[1]


@pytest.mark.parametrize("how", ["shared", "manual_seed", "generator", "per_rank=False"])
def test_a_split_that_was_sound_keeps_its_rows(three, how):
    def script():
        def rows(split):
            dist_repro.init(3, per_rank=how != "per_rank=False")
            torch.rand(5)
            if how == "manual_seed":
                torch.manual_seed(0)
            options = {"generator": torch.Generator().manual_seed(0)} if how == "generator" else {}
            with dist_repro.shared("setup") if how == "shared" else contextlib.nullcontext():
                return split(**options), torch.rand(2).tolist()

        return rows(held_out) == rows(lambda **options: torch.randperm(40, **options).tolist()[30:])

    assert three.run(script) == [True] * 3


def job(path, place, total, *, seen=None):
    """The held-out rows of each phase, and a draw at the top of each epoch."""
    seen = {} if seen is None else seen

    def split(now):
        if now == place:
            with dist_repro.shared("split"):
                seen["by hand"] = np.random.permutation(40)[:10].tolist()
            seen["shared"] = dist_repro.shared("split")(held_out)()
            seen["plain"] = [held_out() for _ in range(2)]

    dist_repro.init(3)
    split("first")
    run = Run(path, {})
    split("before the resume")
    run.resume()
    with dist_repro.isolate_rng():
        torch.rand(3)
        split("after the resume")
    for epoch in range(run.steps_done, min(total, 2)):
        with dist_repro.shared("top"):
            seen[epoch] = torch.rand(1).item()
        seen[epoch] = seen[epoch], held_out()
        list(run.steps(epoch + 1))
    if total > 2:
        split("between phases")
        list(run.steps(total))
    run.close()
    return seen


@pytest.mark.parametrize("place", ["first", "before the resume", "after the resume", "between phases"])
def test_every_launch_gets_the_same_rows_wherever_the_split_stands(three, tmp_path, place):
    def launches(path):
        straight, seen = job(path / "a", place, 5), {}
        for total in 1, 3, 4, 5:
            job(path / "b", place, total, seen=seen)
            assert seen.items() <= straight.items(), total
        assert seen == straight and straight[0] != straight[1]
        return straight

    launches(tmp_path / "one")
    by_rank = three.run(lambda: launches(tmp_path / "three"))
    assert by_rank == [by_rank[0]] * 3


def test_a_split_after_other_draws_than_last_time_stops_the_resume(tmp_path):
    def launch(draws):
        dist_repro.init(3)
        torch.rand(draws)
        held_out()
        return Run(tmp_path, {})

    launch(0).save()
    launch(0).resume()
    with pytest.raises(ReproError, match="random_split has split 40 rows otherwise"):
        launch(1).resume()
    launch(1).resume(exact=False)


class Hiding(data.Dataset):
    def __init__(self, rows):
        self.rows = list(rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def test_any_other_split_that_differs_between_ranks_stops_all_before_a_step(three, tmp_path):
    def script():
        dist_repro.init(3)
        run = Run(tmp_path, {"loader": DataLoader(Hiding(np.random.permutation(40)[:30].tolist()))})
        with pytest.raises(ReproError, match=r"dataset of state\['loader'\] has other values.* on ranks 1, 2"):
            run.resume()
        dist_repro.init(3)
        torch.manual_seed(dist.get_rank())
        with contextlib.suppress(ReproError):  # the ranks of one host notice it here already
            held_out()
        with pytest.raises(ReproError, match="seeded torch by rank"):
            Run(tmp_path, {}).resume()

    three.run(script)
