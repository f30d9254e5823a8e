"""From a new loader to its first batch at 90% of a long epoch, beside torchdata's StatefulDataLoader."""

import itertools
import logging
from functools import partial

import torch
from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import dist_repro
from benchmarks.timing import alternate, report

BATCH = 64


class Stream(IterableDataset):
    def __init__(self, size):
        self.size, self.next = size, 0

    def __iter__(self):
        while self.next < self.size:
            self.next += 1
            yield torch.tensor([self.next])


class StatefulStream(Stream):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def first_batch(make, state):
    loader = make()
    loader.load_state_dict(state)
    return next(iter(loader))


def measure(title, dataset, size, **options):
    contenders = {}
    for cls in (dist_repro.torch.DataLoader, StatefulDataLoader):

        def make(cls=cls):
            return cls(dataset(size), BATCH, **options)

        loader = make()
        batches = iter(loader)
        for _ in itertools.islice(batches, size * 9 // 10 // BATCH):
            pass
        contenders[cls] = partial(first_batch, make, loader.state_dict())
    report(title, *alternate(contenders, rounds=10).values())


def main():
    logging.disable(logging.WARNING)
    dist_repro.init(0)
    measure("10^6 shuffled items", range, 10**6, shuffle=True)
    measure("a stream of 200,000, by replay", Stream, 200_000)
    measure("a stream of 200,000, by its state_dict", StatefulStream, 200_000)
    measure("the same with a worker", StatefulStream, 200_000, num_workers=1)


if __name__ == "__main__":
    main()
