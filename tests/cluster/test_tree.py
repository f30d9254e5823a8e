"""The tree, on expressions instead of numbers, so that any change of order shows."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from dist_repro.cluster import reduction_tree


def add(left, right):
    return f"({left}+{right})"


def by_levels(count):
    row = list(map(str, range(count)))
    while len(row) > 1:
        row = [add(*row[i : i + 2]) if i + 1 < len(row) else row[i] for i in range(0, len(row), 2)]
    return row[0]


def split_at(count, cuts):
    """Each process folds its own range, and the subtrees that are left are added."""
    nodes = []
    for start, stop in zip([0, *cuts], [*cuts, count]):
        adder = reduction_tree.Adder(count, add)
        for rank in range(start, stop):
            adder.push(reduction_tree.leaf(rank), str(rank))
            assert len(adder.stack) <= (1 if start == 0 else 2) * (stop - start).bit_length()
        assert [node for node, _ in adder.stack] == reduction_tree.subtrees(range(start, stop), count)
        nodes += adder.stack
    return reduction_tree.total(nodes, count, add)


def test_frozen_order():
    assert split_at(7, []) == "(((0+1)+(2+3))+((4+5)+6))"


def test_every_split_of_up_to_12_ranks_gives_one_sum():
    for count in range(1, 13):
        splits = (cuts for size in range(count) for cuts in itertools.combinations(range(1, count), size))
        assert {split_at(count, cuts) for cuts in splits} == {by_levels(count)}


@settings(max_examples=200)
@given(st.integers(2, 600).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(1, n - 1)))))
def test_any_split_of_more_does_too(case):
    count, cuts = case
    assert split_at(count, sorted(cuts)) == by_levels(count)


def test_shares_cover_the_ranks_evenly():
    for count, processes in itertools.combinations_with_replacement(range(30, 0, -1), 2):
        shares = [reduction_tree.share(count, process, processes) for process in range(processes)]
        assert list(itertools.chain(*shares)) == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
