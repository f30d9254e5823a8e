"""Iterable datasets in our loader."""

import functools
import itertools
import random
import threading

import pytest
import torch
import torch.distributed as dist

import dist_repro
from dist_repro import ReproError
from dist_repro.torch import DataLoader, VirtualRanks
from tests.torch.iterables import Buffered, Counting, Files, Plain, ids_by_epoch, read, resumes_exactly
from tests.torch.training import bits

CASES = {
    "one shard": (functools.partial(Plain, 43), {}, 43),
    "uneven files": (functools.partial(Files, 31, 2, 9, 0, 17), {"shards": 5}, 59),
    "fewer shards than ranks": (functools.partial(Files, 2, 5, 7, 10, 11, 12), {"shards": 2}, 47),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_each_item_comes_once_and_every_resume_is_exact(three, tmp_path, name):
    make, options, size = CASES[name]
    by_rank = three.run(lambda: resumes_exactly(tmp_path, make, lambda count: range(1, count), **options))
    first, second = ids_by_epoch(by_rank)
    assert sorted(first) == sorted(second) == list(range(size)) and first != second
    assert len(set(map(len, by_rank))) == 1 and all(1 <= len(b) <= 4 for seen in by_rank for _, b in seen.values())
    draws = [draw for seen in by_rank for _, batch in seen.values() for _, draw in batch]
    assert len(set(draws)) == len(draws)


def test_with_fixed_shards_workers_do_not_matter(three, tmp_path):
    def launch():
        make = functools.partial(Files, *range(5, 14))
        resumes_exactly(tmp_path, make, lambda _: [3], then={"num_workers": 2}, shards=9, epochs=1)

    three.run(launch)


@pytest.mark.slow
def test_any_lengths_end_together(three, tmp_path):
    def launch():
        choose, outcomes = random.Random(0), []
        for _ in range(40):
            lengths = [choose.choice([0, 1, 3, 8, 50]) for _ in range(choose.randint(1, 7))]
            dist_repro.init(1)
            loader = DataLoader(Files(*lengths), batch_size=choose.randint(1, 4), shards=len(lengths), pad=False)
            outcomes.append((sum(lengths), [ids.tolist() for ids, _ in loader]))
        return outcomes

    for by_rank in zip(*three.run(launch)):
        assert sorted(id for _, batches in by_rank for batch in batches for id in batch) == list(range(by_rank[0][0]))
        assert len(by_rank[0][1]) - len(by_rank[2][1]) in (0, 1)


def test_3_shards_on_2_ranks_end_on_both(two, tmp_path):
    by_rank = two.run(lambda: read(tmp_path, lambda: Files(8, 8, 8), shards=3))
    assert list(map(len, by_rank)) == [6, 6] and list(map(sorted, ids_by_epoch(by_rank))) == [list(range(24))] * 2


def test_too_few_items_are_padded_with_a_warning_or_dropped(three, tmp_path):
    padded, said = three.warned(lambda: read(tmp_path / "a", lambda: Plain(2), epochs=1))
    assert "repeats 1 sample" in said and len(ids_by_epoch(padded)[0]) == 3
    dropped = three.run(lambda: read(tmp_path / "b", lambda: Plain(35), epochs=1, drop_last=True))
    assert [[len(batch) for _, batch in seen.values()] for seen in dropped] == [[4, 4]] * 3


def test_a_shuffle_buffer_that_its_state_leaves_out_is_replayed(tmp_path):
    straight = resumes_exactly(tmp_path, Buffered, lambda _: [5], epochs=1)
    assert sorted(ids_by_epoch([straight])[0]) == list(range(200))
    control = Buffered()
    first = [id for id, _ in itertools.islice(control, 20)]
    (restored := Buffered()).load_state_dict(control.state_dict())
    assert len(first + list(restored)) < 200


def test_a_state_that_loses_nothing_spares_the_replay(tmp_path):
    straight = read(tmp_path, lambda: Buffered(1), epochs=1, stop=46)
    Buffered.reads = 0
    resume = {"source": tmp_path, "step": 45}
    assert read(tmp_path / "b", lambda: Buffered(1), epochs=1, resume=resume, stop=46) == {45: straight[45]}
    assert Buffered.reads < 30


def test_a_dataset_that_counts_its_epochs_has_another_order_in_each(tmp_path):
    orders = ids_by_epoch([read(tmp_path, Counting, epochs=3, num_workers=2)])
    assert len(set(map(tuple, orders))) == 3 and all(sorted(order) == list(range(24)) for order in orders)
    stock = torch.utils.data.DataLoader(Counting(), num_workers=2, collate_fn=list)
    assert list(stock) == list(stock)


def test_where_workers_are_part_of_the_order_a_change_is_refused(tmp_path):
    read(tmp_path, Counting, stop=2, num_workers=2)
    with pytest.raises(ReproError, match=r"num_workers \(part of the order unless shards= is passed\) was 2 and is 1"):
        read(tmp_path, Counting)
    assert sorted(ids_by_epoch([read(tmp_path, Counting, resume={"exact": False})])[0]) == list(range(24))


def test_changed_data_is_noticed_at_the_resume(tmp_path):
    class Changed(Buffered):
        def __iter__(self):
            return ((id + 1000 * (index > 10), draw) for index, (id, draw) in enumerate(super().__iter__()))

    read(tmp_path, Buffered, stop=5)
    with pytest.raises(ReproError, match="other data after 5 batches"):
        read(tmp_path, Changed)
    assert min(read(tmp_path, Changed, resume={"exact": False}, stop=6)[5][1])[0] >= 1000


def test_a_dataset_that_takes_its_own_share_is_not_cut_twice(three, tmp_path):
    class OwnShare(Plain):
        def ids(self):
            return range([0, 5, 35][dist.get_rank()], [5, 35, 50][dist.get_rank()])

    assert "presharded=True" in three.refusal(lambda: read(tmp_path, lambda: OwnShare(0)))
    assert "presharded=True" in three.refusal(lambda: list(DataLoader(OwnShare(0))))
    by_rank = three.run(lambda: resumes_exactly(tmp_path, lambda: OwnShare(0), lambda _: [1, 3], presharded=True))
    assert sorted(ids_by_epoch(by_rank)[0]) == list(range(50))


def test_one_ranks_data_error_reaches_all(three, tmp_path):
    class Broken(Files):
        def __iter__(self):
            return (item if item[0] != 100 else 1 / 0 for item in super().__iter__())

    assert "ZeroDivisionError" in three.refusal(lambda: read(tmp_path, lambda: Broken(60, 60, 60), shards=3))


def test_virtual_ranks_give_the_same_bits_on_any_process_count(three, two, tmp_path):
    def train(path, stop=None):
        dist_repro.init(5)
        with dist_repro.shared("setup"):
            net = torch.nn.Linear(2, 33, dtype=torch.float64)
        ranks, optimizer = VirtualRanks(4, net), torch.optim.Adam(net.parameters())
        loader = DataLoader(Files(30, 3, 9, 14, 21, 8), batch_size=3, shards=6, virtual_ranks=4)
        run = dist_repro.Run(path, {"net": net, "optimizer": optimizer, "loader": loader}, save_every=1)
        run.resume()
        for _ in range(loader.epoch, 2):
            for batch in run.steps(loader):
                if run.steps_done == stop:
                    return None
                optimizer.zero_grad()
                for ids, draws in ranks.each(batch):
                    net(torch.stack([ids.double(), draws], 1)).square().mean().backward()
                optimizer.step()
        return bits(net)

    straight = train(tmp_path / "straight")
    three.run(train, tmp_path / "run", 5)
    train(tmp_path / "run", 11)
    assert two.run(train, tmp_path / "run") == [straight] * 2


def test_reading_leaves_the_global_generators_alone():
    dist_repro.init(1)
    before = dist_repro.get_rng_state()
    assert len(list(DataLoader(Plain(9), batch_size=None))) == 9 and dist_repro.get_rng_state() == before


def test_bad_input():
    dist_repro.init(1)
    locked = Plain(3)
    locked.lock = threading.Lock()
    for dataset, options, message in [
        (locked, {}, "cannot be copied"),
        (Plain(3), {"shards": 0}, "shards=0"),
        (Plain(3), {"shuffle": True}, "not valid"),
        ([1, 2], {"shards": 2}, "for iterable datasets"),
    ]:
        with pytest.raises(ReproError, match=message):
            DataLoader(dataset, **options)
