"""Users' pipelines on 3 ranks."""

import pytest
import tensorflow as tf

import dist_repro
from tests.harness.pool import Pool
from tests.harness.processes import mpirun
from tests.tensorflow.pipelines import Noisy

Dataset = tf.data.Dataset


@pytest.fixture(scope="module")
def ranks():
    pool = Pool(lambda: mpirun(3), 3, lambda: dist_repro.init(0).rank)
    yield pool
    pool.close()


def epochs(path, make, *, shared=False, wrap=lambda data: data, **options):
    rank = dist_repro.init(1).rank
    if shared:
        with dist_repro.shared("data"):
            data = wrap(make(rank))
    else:
        data = wrap(make(rank))
    run = dist_repro.Run(path, {"data": data}, **options)
    return [[x[-1].tolist() if isinstance(x, tuple) else int(x) for x in run.steps(data)] for _ in "ab"]


def sharded(rank):
    return Dataset.range(30).shuffle(30, seed=7).shard(3, rank)


def covered(by_rank):
    return len({x for mine in by_rank for x in mine})


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("make", [sharded, lambda rank: Dataset.range(30).shuffle(30).shard(3, rank).shuffle(4)])
def test_the_shards_of_a_shuffle_cover_the_data(ranks, tmp_path, make, shared):
    first, second = zip(*ranks.run(lambda: epochs(tmp_path, make, shared=shared)))
    assert covered(first) == covered(second) == 30
    assert first != second


def test_without_a_run_they_would_overlap_and_are_refused(ranks):
    def read(make):
        return [int(x) for x in make(dist_repro.init(1).rank)]

    def inside_shared(rank):
        with dist_repro.shared("data"):
            return sharded(rank)

    assert "Shard first" in ranks.refusal(read, lambda rank: sharded(rank).map(lambda x: x).prefetch(1))
    assert covered(ranks.run(read, inside_shared)) == 30
    assert covered(ranks.run(read, lambda rank: Dataset.range(30).shard(3, rank).shuffle(30, seed=7))) == 30


def test_shards_of_different_fixed_orders_are_stopped(ranks, tmp_path):
    def make(rank):
        return Dataset.range(30).shuffle(30, seed=7, reshuffle_each_iteration=False).shard(3, rank)

    assert "shards overlap" in ranks.refusal(lambda: epochs(tmp_path / "a", make))
    assert covered([mine[0] for mine in ranks.run(lambda: epochs(tmp_path / "b", make, shared=True))]) == 30


@pytest.mark.parametrize("wrap", [lambda data: data, iter])
def test_ranks_that_read_the_same_samples_are_stopped(ranks, tmp_path, wrap):
    def read(name, **options):
        return epochs(tmp_path / name, lambda _: Dataset.range(30).shuffle(30), wrap=wrap, **options)

    assert "All ranks read the same samples" in ranks.refusal(lambda: read("a", shared=True))
    ranks.run(lambda: read("b", shared=True, per_rank=["data"]))
    first, second, third = ranks.run(read, "c")  # as in Horovod's examples
    assert first != second != third


def test_however_far_each_iterator_has_read_ahead(ranks, tmp_path):
    def ahead(rank):
        return Dataset.range(30).shuffle(30).batch(1 + 4 * rank).unbatch()

    assert "All ranks read the same samples" in ranks.refusal(lambda: epochs(tmp_path, ahead, shared=True, wrap=iter))


def test_so_are_those_of_a_py_dataset(ranks, tmp_path):
    assert "All ranks read the same samples" in ranks.refusal(lambda: epochs(tmp_path, lambda _: Noisy()))
