"""dist_repro with DDP."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dist_repro  # +
from benchmarks.compare import job


def train(path, workers, save_every):
    dist.init_process_group("gloo")
    dist_repro.init(job.SEED)  # +
    model = DistributedDataParallel(job.Net())
    optimizer = job.optimizer_for(model)
    loader = dist_repro.torch.DataLoader(job.Digits(), job.batch_size(), shuffle=True, num_workers=workers)
    run = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "loader": loader}, save_every=save_every)  # +
    run.resume()  # +
    for _ in range(loader.epoch, job.EPOCHS):
        for batch in run.steps(loader):
            job.update(model, optimizer, batch)
    return model
