"""A small job that uses every source of randomness, and can be stopped at chosen points."""

import hashlib
import inspect
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

import dist_repro
from dist_repro.torch import DataLoader


class Stop(Exception):
    """Leaves the job with only its checkpoints to show for it. test_launches.py uses SIGKILL."""


def draws():
    return random.random(), float(np.random.rand()), torch.rand((), dtype=torch.float64).item()


def bits(value):
    """A value as something that compares equal only with the same types, layout and bytes."""
    if isinstance(value, torch.Tensor):
        raw = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return str(value.dtype), tuple(value.shape), hashlib.sha256(raw).hexdigest()
    if isinstance(value, dict):
        return {name: bits(item) for name, item in value.items() if not inspect.isroutine(item)}
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [bits(item) for item in value]
    return bits(value.state_dict()) if hasattr(value, "state_dict") else repr(value)


class Noisy(Dataset):
    def __init__(self, size):
        self.size = size
        self.rng = np.random.default_rng()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.randn(8) + index / self.size + sum(draws()) + self.rng.random(), index % 4


def network():
    return nn.Sequential(nn.Linear(8, 67), nn.BatchNorm1d(67), nn.ReLU(), nn.Dropout(0.3), nn.Linear(67, 4))


class Job:
    """3 epochs of 5 steps, on any number of ranks."""

    def __init__(self, path, *, workers=0, device="cpu", net=network, wrap_optimizer=None, **options):
        job = dist_repro.init(77)
        with dist_repro.shared("setup"):
            self.model = net().to(device)
        if dist.is_initialized():
            self.model = DistributedDataParallel(self.model)
        self.device = device
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        if wrap_optimizer:
            self.optimizer = wrap_optimizer(self.optimizer, self.model)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.7)
        self.loader = DataLoader(Noisy(19 * job.world_size), batch_size=4, shuffle=True, num_workers=workers)
        self.losses = []
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "loader", "losses")}
        self.run = dist_repro.Run(path, self.state, **options)

    def update(self, x, y):
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(x.to(self.device)), y.to(self.device))
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def train(self, at=lambda point, step: None):
        self.run.resume()
        for _ in range(self.loader.epoch, 3):
            for x, y in self.run.steps(self.loader):
                at("step", self.run.steps_done)
                loss = self.update(x, y)
            self.losses.append(loss)  # a NameError if a resumed epoch were empty
            self.scheduler.step()
            at("epoch end", self.run.steps_done)
        return bits(self.state)

    def train_until(self, *where, save=False):
        def at(*here):
            if here == where:
                if save:
                    self.run.save()
                raise Stop

        try:
            self.train(at)
        except Stop:
            return
        raise AssertionError(f"The job never reached {where}")
