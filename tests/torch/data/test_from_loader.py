"""Stock loaders that are taken over, and splits that differ between ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import dist_repro
from dist_repro import ReproError
from dist_repro.torch import DataLoader
from tests.torch.training import Noisy, bits

ROWS = list(range(36))
STOCK = {
    "in order": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator()},
    "distributed": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(ROWS)},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1] * 36, 36, replacement=False)},
    "a subset": lambda: {"batch_size": 4, "sampler": data.SubsetRandomSampler(ROWS)},
    "batches": lambda: {"batch_sampler": [ROWS[start : start + 3] for start in range(0, 36, 3)]},
    "unbatched": lambda: {"batch_size": None, "shuffle": True, "collate_fn": lambda row: torch.tensor([row])},
}


@pytest.mark.parametrize("name", STOCK)
def test_the_ranks_share_the_rows_and_resume_in_mid_epoch(three, name):
    def launch():
        dist_repro.init(3)
        first, second = (DataLoader.from_loader(data.DataLoader(ROWS, **STOCK[name]())) for _ in range(2))
        batches = iter(first)
        seen = [next(batches).tolist(), next(batches).tolist()]
        second.load_state_dict(first.state_dict())
        rest = [batch.tolist() for batch in batches]
        return seen + rest, rest == [batch.tolist() for batch in second]

    by_rank = three.run(launch)
    assert sorted(row for batches, _ in by_rank for batch in batches for row in batch) == ROWS
    assert all(resumes for _, resumes in by_rank)


def test_it_equals_ours_with_the_same_arguments():
    dist_repro.init(3)
    options = {"batch_size": 4, "shuffle": True, "drop_last": True, "collate_fn": lambda rows: rows[::-1]}
    stock = data.DataLoader(Noisy(10), num_workers=1, prefetch_factor=3, persistent_workers=True, timeout=60, **options)
    ours = DataLoader.from_loader(stock)
    assert (ours.num_workers, ours.prefetch_factor, ours.persistent_workers, ours.timeout) == (1, 3, True, 60)
    assert DataLoader.from_loader(ours) is ours
    expected = bits(list(DataLoader(Noisy(10), name="other", **options)))
    assert bits(list(DataLoader.from_loader(stock, name="other", num_workers=0))) == expected


def test_what_is_refused():
    class Prefetching(data.DataLoader):
        def __iter__(self):
            return iter(list(super().__iter__()))

    class Collating(data.DataLoader):
        def __init__(self, rows):
            super().__init__(rows, 36, collate_fn=sum)

    dist_repro.init(3)
    assert list(DataLoader.from_loader(Collating(ROWS))) == [sum(ROWS)]
    for message, given, options in [
        ("Prefetching iterates in its own way", Prefetching(ROWS), {}),
        ("got a list", ROWS, {}),
        ("Pass name= where it is made", DataLoader(ROWS), {"name": "b"}),
    ]:
        with pytest.raises(ReproError, match=message):
            DataLoader.from_loader(given, **options)


def split(how):
    if how == "disjoint":
        return data.Subset(ROWS, ROWS[dist.get_rank() :: 3])
    if how == "random_split":
        return data.random_split(ROWS, [24, 12])[0]
    with dist_repro.shared("setup") if how == "shared" else torch.no_grad():
        rows = data.Subset(ROWS, torch.randperm(36)[:24].tolist())
    rows.dist_repro_per_rank = how == "on purpose"
    return rows


def is_refused(action):
    try:
        action()
    except ReproError as error:
        return "another random split" in str(error)
    return False


@pytest.mark.parametrize("how", ["per rank", "shared", "random_split", "disjoint", "on purpose"])
def test_a_split_that_leaks_is_refused_with_only_init(three, how):
    def launch():
        dist_repro.init(3)
        stock = data.DataLoader(split(how), num_workers=1, worker_init_fn=dist_repro.worker_init)
        return is_refused(lambda: DataLoader.from_loader(stock)), is_refused(lambda: list(stock))

    assert [any(place) for place in zip(*three.run(launch))] == [how == "per rank"] * 2
