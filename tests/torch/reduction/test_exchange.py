"""The exchange on more processes than can be started, each played by a generator over a channel in memory."""

from collections import defaultdict, deque

import pytest
import torch

from dist_repro.cluster import reduction_tree
from dist_repro.torch.reduction import all_reduce
from dist_repro.torch.reduction.p2p import Channel

ELEMENTS = 32 * 384


class MemoryChannel(Channel):
    def __init__(self, rank, size, mail):
        self.rank, self.size, self.mail, self.sent = rank, size, mail, []

    def _start(self, sends, receives):
        assert all(tensor.data_ptr() % 16 == 0 for _, tensor in (*sends, *receives))
        for peer, tensor in sends:
            self.mail[self.rank, peer].append(tensor.clone())
            self.sent.append(tensor.numel())
        return lambda: [tensor.copy_(self.mail[peer, self.rank].popleft()) for peer, tensor in receives]


def mean_on(processes, leaves):
    count, mail = len(leaves), defaultdict(deque)
    channels, results, running = [MemoryChannel(rank, processes, mail) for rank in range(processes)], [], []
    for channel in channels:
        adder = reduction_tree.Adder(count, torch.add)
        for rank in reduction_tree.share(count, channel.rank, processes):
            adder.push(reduction_tree.leaf(rank), leaves[rank].clone())
        rows = [value for _, value in adder.stack]
        results.append(rows[-1])
        running.append(all_reduce.Exchange(channel, count).mean(rows))
    for waits in zip(*running):
        for wait in waits:
            wait()
    assert not any(mail.values())
    return {result.numpy().tobytes() for result in results}, channels


@pytest.mark.parametrize("elements", [1, 1037])
@pytest.mark.parametrize("count", [7, 24, 32])
def test_every_process_count_gives_the_trees_mean(count, elements):
    leaves = torch.randn(count, elements, generator=torch.Generator().manual_seed(0))
    expected = reduction_tree.total(zip(map(reduction_tree.leaf, range(count)), leaves), count, torch.add) / count
    for processes in range(2, count + 1):
        assert mean_on(processes, leaves)[0] == {expected.numpy().tobytes()}


@pytest.mark.parametrize(("processes", "count", "messages"), [(4, 16, 6), (24, 48, 18), (128, 128, 30)])
def test_equal_shares_send_a_rings_bytes_in_few_messages(processes, count, messages):
    _, channels = mean_on(processes, torch.ones(count, ELEMENTS))
    ring = 2 * (processes - 1) * ELEMENTS * 4 // processes
    assert {(len(channel.sent), sum(channel.sent)) for channel in channels} == {(messages, ring)}


@pytest.mark.parametrize(("processes", "sizes"), [(1024, [8, 8, 8, 2]), (16384, [8, 8, 8, 8, 4]), (1000, [8, 125])])
def test_the_documented_levels(processes, sizes):
    assert [len(level.members) for level in all_reduce.levels(5, processes, processes)] == sizes
