"""PyTorch's notes on reproducibility, with every rank's generators saved and the epoch replayed up to the step."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.compare import job
from benchmarks.compare.helpers import get_generators, seed_all, seed_worker, set_generators  # +


def train(path, workers, save_every):
    dist.init_process_group("gloo")
    seed_all(job.SEED + dist.get_rank())  # +
    torch.use_deterministic_algorithms(True)  # +
    data, model = job.Digits(), DistributedDataParallel(job.Net())
    optimizer = job.optimizer_for(model)
    sampler = DistributedSampler(data)
    seeding = {"generator": torch.Generator(), "worker_init_fn": seed_worker}  # +
    loader = DataLoader(data, job.batch_size(), sampler=sampler, num_workers=workers, **seeding)
    done, saved = 0, None  # +
    if checkpoints := sorted(path.glob("*.pt")):  # +
        saved = torch.load(checkpoints[-1])  # +
        model.load_state_dict(saved["model"])  # +
        optimizer.load_state_dict(saved["optimizer"])  # +
        done = saved["step"]  # +
    for epoch in range(done // len(loader), job.EPOCHS):
        sampler.set_epoch(epoch)
        loader.generator.manual_seed(job.SEED + epoch * job.world_size() + dist.get_rank())  # +
        batches = iter(loader)  # +
        if saved:  # +
            for _ in range(done % len(loader)):  # +
                next(batches)  # +
            set_generators(saved["generators"][dist.get_rank()])  # +
            saved = None  # +
        for batch in batches:
            job.update(model, optimizer, batch)
            done += 1  # +
            if done % save_every == 0:  # +
                generators = [None] * job.world_size()  # +
                dist.all_gather_object(generators, get_generators())  # +
                if dist.get_rank() == 0:  # +
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}  # +
                    torch.save({**state, "step": done, "generators": generators}, path / f"{done:05}.pt")  # +
    return model
