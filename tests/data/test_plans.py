from hypothesis import given, settings
from hypothesis import strategies as st

from dist_repro.data.batch_plans import BatchPlan, SamplePlan, Slots


def share_out(plan, world_size):
    by_rank = [list(plan.batches(rank, 0)) for rank in range(world_size)]
    for rank, batches in enumerate(by_rank):
        assert len(batches) == plan.length(rank)
        assert all(batches)
        assert list(plan.batches(rank, 2)) == batches[2:]
    return by_rank, sorted(index for batches in by_rank for batch in batches for index in batch)


@settings(max_examples=600)
@given(st.integers(0, 80), st.integers(1, 7), st.integers(1, 9), st.booleans(), st.booleans())
def test_samples_are_dealt_once_and_evenly(size, batch_size, world_size, drop_last, pad):
    plan = SamplePlan(None, size, Slots(size, batch_size, world_size, drop_last=drop_last, pad=pad), world_size)
    by_rank, seen = share_out(plan, world_size)
    assert all(len(batch) <= batch_size for batches in by_rank for batch in batches)
    possible = -(-size // (batch_size * world_size)) * world_size <= size
    if drop_last:
        assert seen == list(range(size - size % (batch_size * world_size)))
    elif possible or not pad:
        assert seen == list(range(size))
    else:
        assert set(seen) == set(range(size))
        assert 0 < len(seen) - size == plan.padding < world_size
    if drop_last or possible or pad:
        assert len(set(map(len, by_rank))) == 1


@settings(max_examples=300)
@given(st.lists(st.integers(1, 5), max_size=12), st.integers(1, 7))
def test_a_batch_samplers_batches_are_dealt_once_and_evenly(sizes, world_size):
    indices = iter(range(sum(sizes)))
    plan = BatchPlan([[next(indices) for _ in range(n)] for n in sizes], world_size, drop_last=False, pad=True)
    by_rank, seen = share_out(plan, world_size)
    assert len(set(map(len, by_rank))) == 1
    assert set(seen) == set(range(sum(sizes)))
    assert len(seen) == sum(sizes) + plan.padding
    assert (plan.padding == 0) == (sum(sizes) >= len(sizes) + -len(sizes) % world_size)


def test_frozen_layout():
    plan = SamplePlan(None, 19, Slots(19, 3, 3, drop_last=False, pad=True), 3)
    assert share_out(plan, 3)[0] == [
        [[0, 1, 2], [9, 10], [15, 16]],
        [[3, 4, 5], [11, 12], [17]],
        [[6, 7, 8], [13, 14], [18]],
    ]
