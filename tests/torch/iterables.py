"""Iterable datasets as people write them, and a loop that reads them."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

import dist_repro
from dist_repro.torch import DataLoader


class Plain(IterableDataset):
    """It knows nothing of workers or ranks. Each item is an id and a draw."""

    def __init__(self, size):
        self.size = size
        self.rng = np.random.default_rng()

    def ids(self):
        return random.sample(range(self.size), self.size)

    def __iter__(self):
        return ((id, self.rng.random() + torch.rand(()).item()) for id in self.ids())


class Files(Plain):
    """Files of the given lengths. Each worker takes its part of one shuffled list of them."""

    def __init__(self, *lengths):
        super().__init__(sum(lengths))
        self.files = np.split(np.arange(self.size), np.cumsum(lengths)[:-1])

    def ids(self):
        info, order = get_worker_info(), self.rng.permutation(len(self.files))
        return [int(id) for index in order[info.id :: info.num_workers] for id in self.files[index]]


class Counting(IterableDataset):
    """It counts its own epochs."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        info = get_worker_info()
        return ((id, 0.0) for id in random.Random(self.passes).sample(range(24), 24)[info.id :: info.num_workers])


class Buffered(IterableDataset):
    """200 ids through a shuffle buffer, whose contents its state leaves out."""

    #: How many ids any copy in this process has read.
    reads = 0

    def __init__(self, slots=16):
        self.slots, self.next = slots, 0

    def __iter__(self):
        buffer = []
        while self.next < 200 or buffer:
            while self.next < 200 and len(buffer) < self.slots:
                buffer.append(self.next)
                self.next += 1
                Buffered.reads += 1
            yield buffer.pop(random.randrange(len(buffer))), random.random()

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def read(path, make, *, epochs=2, stop=None, resume=(), **options):
    """By step, the epoch and the batch. It saves at every step, and every batch takes a collective."""
    dist_repro.init(3)
    loader = DataLoader(make(), **{"batch_size": 4, "collate_fn": list, **options})
    exempt = {"exempt": ("seen", "reads")} if hasattr(dist_repro.Run, "epochs") else {}  # old releases run this too
    run = dist_repro.Run(path, {"loader": loader}, save_every=1, keep=None, trace=False, **exempt)
    seen = {}
    run.resume(**dict(resume))
    for epoch in range(loader.epoch, epochs):
        for batch in run.steps(loader):
            if run.steps_done == stop:
                return seen
            if dist.is_initialized():
                dist.all_reduce(torch.zeros(1))
            seen[run.steps_done] = epoch, list(map(tuple, batch))
    return seen


def ids_by_epoch(by_rank):
    epochs = {}
    for _, (epoch, batch) in sorted(item for seen in by_rank for item in seen.items()):
        epochs.setdefault(epoch, []).extend(int(id) for id, _ in batch)
    return list(epochs.values())


def resumes_exactly(path, make, steps, *, then=(), **options):
    """The unbroken run, having checked a resume from each of the steps against it."""
    straight = read(path / "straight", make, **options)
    for step in steps(len(straight)):
        resume = {"source": path / "straight", "step": step}
        resumed = read(path / str(step), make, resume=resume, **{**options, **dict(then)})
        assert resumed == {number: batch for number, batch in straight.items() if number >= step}, step
    return straight
