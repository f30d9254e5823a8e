import itertools
import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils import data

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from dist_repro.rng import dataset_generators
from dist_repro.torch import DataLoader
from dist_repro.torch.data import fetching, samplers
from tests.harness import processes
from tests.torch.datasets import Draws, drawn, mark_dataset, rows


@pytest.fixture(autouse=True)
def seeded():
    dist_repro.init(1234)


def two_epochs(dataset=None, **options):
    loader = DataLoader(dataset or Draws(11), **{"batch_size": 3, "shuffle": True, **options})
    return rows(loader) + rows(loader)


def indices(loader):
    return [batch.tolist() for batch in loader]


def test_frozen_vectors():
    assert indices(DataLoader(range(7), batch_size=4, shuffle=True)) == [[3, 1, 5, 4], [2, 6, 0]]
    assert [int(value * 2**20) for value in rows(DataLoader(Draws(1)))[0]] == [
        0,
        388374,
        887274,
        237421,
        831392,
        551357,
        263655,
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 2, "prefetch_factor": 1},
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "forkserver"},
        {"num_workers": 2, "pin_memory": True, "worker_init_fn": dist_repro.worker_init},
    ],
    ids=lambda options: "-".join(map(str, options)),
)
def test_batches_do_not_depend_on_workers(options):
    expected = two_epochs()
    assert len(set(drawn(expected))) == 2 * 11 * 6
    assert two_epochs(**options) == expected


def test_the_stock_loaders_batches_do():
    def stock(workers):
        dist_repro.init(1)
        return rows(data.DataLoader(Draws(11), num_workers=workers, worker_init_fn=dist_repro.worker_init))

    assert stock(1) != stock(2)


@pytest.mark.parametrize("workers", [0, 2])
def test_iterating_leaves_all_generators_alone(workers):
    dataset = Draws(11)
    before = dist_repro.get_rng_state(), dataset.owned[2].getstate()
    two_epochs(dataset, num_workers=workers)
    two_epochs(dataset, num_workers=workers, shuffle=False, sampler=data.RandomSampler(dataset))
    assert (dist_repro.get_rng_state(), dataset.owned[2].getstate()) == before


class Batched(Draws):
    def __getitems__(self, indices):
        return [self[index] * -1 for index in indices]


class Lazy(Draws):
    def __getitem__(self, index):
        if not hasattr(self, "late"):
            self.late = np.random.default_rng()
        return torch.tensor([index, self.late.random()])


class Summing(Draws):
    def __getitem__(self, index):
        return torch.stack([torch.randn(300_000).sum(), torch.tensor(torch.get_num_threads())])


@pytest.mark.parametrize("dataset", [Batched, Lazy, Summing])
def test_getitems_late_generators_and_threads(dataset):
    dist_repro.init(1, threads=2)
    alone = two_epochs(dataset(5))
    assert torch.get_num_threads() == 2
    assert alone == two_epochs(dataset(5), num_workers=2)
    assert dataset is not Batched or min(row[0] for row in alone) == -4
    assert dataset is not Summing or {row[1] for row in alone} == {1}


def test_collation_is_keyed_too():
    class Mixup:
        rng = np.random.default_rng()

        def __call__(self, items):
            return torch.tensor([[0, random.random(), self.rng.random()]])

    alone = two_epochs(collate_fn=Mixup())
    assert len(set(drawn(alone))) == 16
    assert alone == two_epochs(collate_fn=Mixup(), num_workers=2)


def test_a_shared_stream_in_a_worker_is_refused():
    def collate(items):
        with pytest.raises(ReproError) as caught, dist_repro.shared("size"):
            pass
        return str(caught.value)

    (said,) = DataLoader(range(1), num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    assert "Workers know no steps" in said


def test_the_users_worker_init_sees_their_own_dataset():
    class Marked(Draws):
        def __getitem__(self, index):
            return self.marked

    assert list(DataLoader(Marked(2), batch_size=None, num_workers=1, worker_init_fn=mark_dataset)) == [True, True]


@pytest.mark.parametrize("world_size", [1, 3, 4])
def test_each_sample_counts_once_on_any_number_of_ranks(world_size):
    loaders = [DataLoader(range(10), 2, True, rank=rank, world_size=world_size) for rank in range(world_size)]
    by_rank = [indices(loader) for loader in loaders]
    assert sorted(index for batches in by_rank for batch in batches for index in batch) == list(range(10))
    assert {len(batches) for batches in by_rank} == {len(loader) for loader in loaders} == {-(-5 // world_size)}


def test_padding_is_announced_and_can_be_declined():
    with pytest.warns(ReproWarning, match="repeats 2 sample.*pad=False"):
        assert indices(DataLoader(range(4), rank=2, world_size=3)) == [[2], [1]]
    assert indices(DataLoader(range(4), rank=2, world_size=3, pad=False)) == [[2]]


SAMPLERS = {
    "shuffle": lambda: {"shuffle": True, "batch_size": 2},
    "random": lambda: {"sampler": data.RandomSampler(range(12), generator=torch.Generator()), "batch_size": 2},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * 12, 12, replacement=False), "batch_size": 2},
    "batches": lambda: {"batch_sampler": data.BatchSampler(data.RandomSampler(range(12)), 3, False)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(12)), "batch_size": 2},
    "distributed batches": lambda: {"batch_sampler": data.BatchSampler(data.DistributedSampler(range(12)), 2, False)},
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_is_one_order_sharded_once(three, name):
    def case():
        dist_repro.init(1)
        loader = DataLoader(Draws(12), **SAMPLERS[name]())
        assert len(loader) == 2
        epochs = [rows(loader), rows(loader)]
        loader.set_epoch(1)
        next(iterator := iter(loader))
        resumed = DataLoader(Draws(12), **SAMPLERS[name]())
        resumed.load_state_dict(loader.state_dict())
        assert rows(resumed) == rows(iterator)
        return epochs

    first, second = ([row for by_rank in epoch for row in by_rank] for epoch in zip(*three.run(case)))
    assert sorted(row[0] for row in first) == sorted(row[0] for row in second) == list(range(12))
    assert [row[0] for row in first] != [row[0] for row in second]
    assert len(set(drawn(first + second))) == 24 * 6


def test_without_sharding_every_rank_reads_everything(three):
    def case():
        dist_repro.init(1)
        return indices(DataLoader(range(4), batch_size=4, shard=False))

    assert three.run(case) == [[[0, 1, 2, 3]]] * 3


def test_a_sampler_that_counts_epochs_itself_is_caught_on_resume():
    class Counting:
        calls = 0

        def __iter__(self):
            self.calls += 1
            return iter(np.random.default_rng(self.calls).permutation(9).tolist())

    loader = DataLoader(range(9), sampler=Counting())
    list(loader)
    iterator = iter(loader)
    next(iterator)
    resumed = DataLoader(range(9), sampler=Counting())
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ReproError, match=r"another order.*set_epoch"):
        list(resumed)


def test_a_peek_moves_nothing_and_leaving_moves_on(tmp_path):
    loader = DataLoader(range(20), batch_size=2, shuffle=True, num_workers=1, persistent_workers=True)
    epochs = [indices(loader) for _ in range(3)]
    loader.set_epoch(0)
    assert next(iter(loader)).tolist() == epochs[0][0]
    assert (loader.epoch, loader.position) == (0, 0)

    run = Run(tmp_path, {"loader": loader})
    seen = []
    for batch in run.steps(loader):
        next(iter(loader))
        seen.append(batch.tolist())
        if loader.position == 3:
            break
    assert seen == epochs[0][:3]
    assert (loader.epoch, loader.position) == (1, 0)
    assert [batch.tolist() for _, batch in run.steps(zip(range(1), loader))] == epochs[1][:1]
    assert indices(loader) == epochs[2]


def test_leaving_moves_on_without_a_run_too():
    loader = DataLoader(range(20), shuffle=True)
    assert indices(itertools.islice(loader, 4)) != indices(itertools.islice(loader, 4))
    assert loader.epoch == 2


def test_a_billion_items_need_no_memory_and_no_replay():
    class Huge:
        reads = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            self.reads += 1
            return index

    tracemalloc.start()
    loader = DataLoader(dataset := Huge(), batch_size=10, shuffle=True)
    loader.load_state_dict({**loader.state_dict(), "position": 10**8 - 2})
    assert len(indices(loader)) == 2
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.reads == 20
    assert peak < 5_000_000


class Endless:
    def __iter__(self):
        return itertools.repeat(0)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (iter([]), {}, "is no dataset"),
        (range(3), {"batch_size": 0}, "batch_size"),
        (range(3), {"shuffle": True, "sampler": [0]}, "mutually exclusive"),
        (range(3), {"in_order": False}, "in_order"),
        (range(3), {"rank": 1}, "together"),
        (range(3), {"rank": 3, "world_size": 3}, "world_size=3"),
        (range(3), {"sampler": iter([0])}, "only once"),
    ],
)
def test_bad_loaders(dataset, options, message):
    with pytest.raises(ReproError, match=message):
        next(iter(DataLoader(dataset, **options)))


def test_a_sampler_too_long_to_hold_is_drawn_as_it_is_needed(monkeypatch):
    monkeypatch.setattr(samplers, "_ENDLESS", 100)
    dist_repro.init(1)
    sampler = torch.utils.data.RandomSampler(range(9), replacement=True, num_samples=10**10)
    loader = DataLoader(range(9), sampler=sampler, batch_size=10)
    assert len(loader) == 10**9 and len(next(iter(loader))) == 10


@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_an_endless_sampler_is_divided_among_ranks_and_resumed(monkeypatch, sized, batched):
    class Draws:
        def __iter__(self):
            while True:
                yield random.randrange(9)

    def read(count, position=None, **options):
        sampler = type("Sampler", (Draws,), {"__len__": lambda _: 9} if sized else {})()
        order = (
            {"batch_sampler": data.BatchSampler(sampler, 2, False)}
            if batched
            else {"sampler": sampler, "batch_size": 2}
        )
        loader = DataLoader(range(9), **order, **options)
        if position:
            loader.load_state_dict({**loader.state_dict(), "position": position})
        return [random.random() and batch.tolist() for batch in itertools.islice(loader, count)]

    monkeypatch.setattr(samplers, "_ENDLESS", 100), monkeypatch.setattr(samplers, "_PIECE", 64)
    dist_repro.init(1)
    whole = read(300)
    assert len(whole) == 300 and whole[:100] != whole[100:200] and read(100, 200) == whole[200:]
    assert [read(100, rank=rank, world_size=3) for rank in range(3)] == [whole[rank::3] for rank in range(3)]


def test_a_sampler_that_was_taken_for_endless_and_ends(monkeypatch):
    monkeypatch.setattr(samplers, "_ENDLESS", 100), monkeypatch.setattr(samplers, "_PIECE", 64)
    dist_repro.init(1)
    sampler = type("Sampler", (), {"__iter__": lambda _: iter([0] * 500)})()
    with pytest.raises(ReproError, match=r"taken for endless.*__len__"):
        indices(DataLoader(range(9), sampler=sampler))


def test_a_sampler_that_invents_attributes_and_a_mock_in_a_dataset(tmp_path):
    class Inventive:
        def __getattr__(self, name):
            return Inventive()

        def __iter__(self):
            return iter(range(6))

    dist_repro.init(1)
    dataset = data.Subset(range(6), range(6))
    dataset.client, dataset.other = mock.MagicMock(), Inventive()
    loader = DataLoader(dataset, sampler=Inventive(), rank=1, world_size=3)
    run = Run(tmp_path, {"loader": loader}, save_every=1)
    assert [int(index) for index in run.steps(loader)] == [1, 4]


def test_a_sampler_with_next_that_starts_again_at_each_pass():
    class LikeLhotses:
        def __iter__(self):
            self.left = [0, 1, 2]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    dist_repro.init(1)
    loader = DataLoader(range(3), batch_size=None, sampler=LikeLhotses())
    assert [*loader, *loader] == [2, 1, 0] * 2


def test_a_batch_keys_only_the_generators_of_its_own_parts(monkeypatch):
    class Part(torch.utils.data.Dataset):
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.rng.random()

    def epoch():
        dist_repro.init(1)
        loader = DataLoader(torch.utils.data.ConcatDataset([Part() for _ in range(40)]), batch_size=4, shuffle=True)
        with mock.patch.object(dataset_generators, "rekey", wraps=dataset_generators.rekey) as rekey:
            return torch.cat(list(loader)).tolist(), max(len(call.args[0]) for call in rekey.call_args_list)

    values, most = epoch()
    monkeypatch.setattr(fetching, "_FEW", 999)
    assert epoch() == (values, 40) and most == 4


@pytest.mark.slow
def test_an_iterator_that_outlives_our_modules_ends_quietly():
    code = """
import sys, torch, dist_repro
from dist_repro.data import passes
from dist_repro.process import steps

dist_repro.init(1)
loader = dist_repro.torch.DataLoader(range(10), batch_size=2)
sys.held, steps.held = passes, iter(loader)
with dist_repro.Run(None, dict(loader=loader)).step():
    print(next(steps.held).tolist())
"""
    output = processes.python(code).finish()
    assert "[0, 1]" in output and "Exception ignored" not in output
