"""The PyTorch jobs of the stored runs. See runs.py."""

import itertools
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import dist_repro
from dist_repro.torch import DataLoader, VirtualRanks
from tests.harness.stored.runs import EPOCHS, SAVED, SEED, Stop


def row(index, rng):
    draws = random.getrandbits(3), np.random.randint(8), int(torch.randint(8, ())), rng.integers(8)
    return torch.tensor([index, *draws], dtype=torch.float64)


class Rows(Dataset):
    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return row(index, self.rng)


class Stream(IterableDataset):
    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng()

    def __iter__(self):
        shard = get_worker_info()
        return (row(index, self.rng) for index in range(shard.id, self.size, shard.num_workers))


class Net(nn.Module):
    """Its gradients are multiples of 15, so their mean over 3 or 5 ranks is whole."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(5, dtype=torch.float64))
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.total += x.sum()
        return 15 * (self.weight * x * torch.randint(3, x.shape)).sum()


class CountingNet(Net):
    """It depends on an attribute that its `state_dict` leaves out."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls % 3)


class Halving(torch.optim.lr_scheduler.StepLR):
    """Its state leaves out the keys that come and go with torch's versions."""

    def __init__(self, optimizer):
        super().__init__(optimizer, 1, 0.5)

    def state_dict(self):
        return {name: getattr(self, name) for name in ("step_size", "gamma", "base_lrs", "last_epoch", "_last_lr")}


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)


def numbers(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).tolist()


def trained(net, optimizer):
    """What training has changed in a model and its optimizer."""
    (group,) = optimizer.param_groups
    momentum = optimizer.state[net.weight]["momentum_buffer"]
    return {"weight": numbers(net.weight), "total": net.total.item(), "momentum": numbers(momentum), "lr": group["lr"]}


class Job:
    def __init__(self, net, model, loader, stop):
        self.net, self.model, self.loader, self.stop = net, model, loader, stop
        self.optimizer = optimizer_of(model)
        self.scheduler = Halving(self.optimizer)
        self.counts = {"updates": 0}
        self.state = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "loader", "counts")}

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.counts["updates"] += 1

    def step(self, x):
        self.model(x).backward()
        self.update()

    def resume_and_train(self, path, exact, **loop):
        run = dist_repro.Run(path, self.state, save_every=SAVED)
        run.resume(exact=exact)
        return self.train(run, **loop)

    def train(self, run, *, over=lambda loader: loader, step=None):
        steps = []
        for _ in range(self.loader.epoch, EPOCHS):
            for item in run.steps(over(self.loader)):
                if run.steps_done == self.stop:
                    raise Stop
                (step or self.step)(item)
                steps.append([self.loader.epoch, self.loader.position, numbers(self.net.weight)])
                run.log(weight=steps[-1][-1][0])
            self.scheduler.step()
            steps[-1].append(random.getrandbits(8))  # a draw between epochs
        run.close()
        return {"steps": steps, "end": {**trained(self.net, self.optimizer), **self.counts}}


def with_ddp(dataset, stop, **options):
    net = CountingNet()
    return Job(net, DistributedDataParallel(net), DataLoader(dataset, batch_size=2, **options), stop)


def ddp(path, *, stop=None, seed=SEED, exact=True):
    dist_repro.init(seed)
    return with_ddp(Rows(29), stop, shuffle=True).resume_and_train(path, exact)


def limited(path, *, stop=None, seed=SEED, exact=True):
    """Its epochs are cut short, and it is saved while gradients accumulate."""
    dist_repro.init(seed)
    job = with_ddp(Rows(48), stop, shuffle=True)

    def step(item):
        index, x = item
        job.model(x).backward()
        if index in (2, 4):
            job.update()

    return job.resume_and_train(path, exact, over=lambda loader: enumerate(itertools.islice(loader, 5)), step=step)


def iterable(path, *, stop=None, seed=SEED, exact=True):
    dist_repro.init(seed)
    return with_ddp(Stream(30), stop, shards=3).resume_and_train(path, exact)


def virtual(path, *, stop=None, seed=SEED, exact=True):
    dist_repro.init(seed)
    net = Net()
    ranks = VirtualRanks(5, net)
    job = Job(net, net, DataLoader(Rows(48), batch_size=2, shuffle=True, virtual_ranks=5), stop)

    def step(batch):
        for x in ranks.each(batch):
            net(x).backward()
        job.update()

    return job.resume_and_train(path, exact, step=step)


def fsdp2(path, *, stop=None, seed=SEED, exact=True):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist_repro.init(seed)
    net = fully_shard(Net(), mesh=init_device_mesh("cpu", (3,)))
    return Job(net, net, DataLoader(Rows(29), batch_size=2, shuffle=True), stop).resume_and_train(path, exact)


def own_checkpoint(path, *, stop=None, seed=SEED, exact=True):
    """The script writes its own file, with `Run(None).state_dict()` in it."""
    dist_repro.init(seed)
    job = with_ddp(Rows(29), stop, shuffle=True)
    run, file = dist_repro.Run(None, job.state), path / "last.pt"
    if file.exists():
        saved = torch.load(file, weights_only=True)
        job.model.load_state_dict(saved["model"])
        job.optimizer.load_state_dict(saved["optimizer"])
        run.load_state_dict(saved["run"], exact=exact)

    def step(x):
        job.step(x)
        if run.steps_done + 1 == SAVED and dist.get_rank() == 0:
            path.mkdir()
            parts = {"model": job.model, "optimizer": job.optimizer, "run": run}
            torch.save({name: part.state_dict() for name, part in parts.items()}, file)

    return job.train(run, step=step)
