"""Plain PyTorch with `StatefulDataLoader`, and a dataset whose state is its generators, as torchdata's tutorial has."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader  # +
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler  # +

from benchmarks.compare import job
from benchmarks.compare.helpers import StatefulDigits, get_generators, seed_all, seed_worker, set_generators  # +


def train(path, workers, save_every):
    dist.init_process_group("gloo")
    seed_all(job.SEED + dist.get_rank())  # +
    torch.use_deterministic_algorithms(True)  # +
    data, model = StatefulDigits(), DistributedDataParallel(job.Net())
    optimizer = job.optimizer_for(model)
    sampler = StatefulDistributedSampler(data)
    seeding = {"generator": torch.Generator(), "worker_init_fn": seed_worker}  # +
    loader = StatefulDataLoader(data, job.batch_size(), sampler=sampler, num_workers=workers, **seeding)
    done = 0  # +
    if checkpoints := sorted(path.glob("*.pt")):  # +
        saved = torch.load(checkpoints[-1], weights_only=False)  # +
        model.load_state_dict(saved["model"])  # +
        optimizer.load_state_dict(saved["optimizer"])  # +
        done, (position, generators) = saved["step"], saved["ranks"][dist.get_rank()]  # +
        if done % len(loader):  # +
            loader.load_state_dict(position)  # +
        set_generators(generators)  # +
    for epoch in range(done // len(loader), job.EPOCHS):
        sampler.set_epoch(epoch)
        loader.generator.manual_seed(job.SEED + epoch * job.world_size() + dist.get_rank())  # +
        for batch in loader:
            job.update(model, optimizer, batch)
            done += 1  # +
            if done % save_every == 0:  # +
                ranks = [None] * job.world_size()  # +
                dist.all_gather_object(ranks, (loader.state_dict(), get_generators()))  # +
                if dist.get_rank() == 0:  # +
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}  # +
                    torch.save({**state, "step": done, "ranks": ranks}, path / f"{done:05}.pt")  # +
    return model
