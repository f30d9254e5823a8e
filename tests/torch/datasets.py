"""Datasets for tests whose workers are spawned, and so must be able to import them cheaply."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

import dist_repro


class Draws(Dataset):
    """Each item is its index, and a draw from every global generator and every kind of owned one."""

    def __init__(self, size):
        self.size = size
        self.owned = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        drawn = [generator.random() for generator in (random, np.random, *self.owned)]
        return torch.tensor([index, *drawn, torch.rand((), dtype=torch.float64)], dtype=torch.float64)


def wrapped_worker_init(worker_id):
    dist_repro.worker_init(worker_id)


def mark_dataset(worker_id):
    get_worker_info().dataset.marked = True


def rows(loader):
    return [row for batch in loader for row in batch.tolist()]


def drawn(rows):
    return [value for row in rows for value in row[1:]]
