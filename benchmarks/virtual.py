"""A step on virtual ranks beside stock DDP doing the same micro-batches under `no_sync`, with default kernels."""

import functools
import tempfile
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from benchmarks import models
from benchmarks.ranks import arguments, settle, start
from benchmarks.timing import alternate, report
from dist_repro.torch import VirtualRanks


def virtual_step(run, ranks, net, optimizer, x):
    with run.step():
        optimizer.zero_grad()
        for _ in ranks.each():
            net(x).square().mean().backward()
        optimizer.step()


def measure(args, local):
    job, x = dist_repro.current(), models.batch(args.device)
    net, ddp = models.transformer().to(args.device), DistributedDataParallel(models.transformer().to(args.device))
    ranks = VirtualRanks(local * job.world_size, net)
    ours, theirs = (torch.optim.AdamW(model.parameters()) for model in (net, ddp))

    def stock():
        theirs.zero_grad()
        for index in range(local):
            with ddp.no_sync() if index < local - 1 else nullcontext():
                ddp(x).square().mean().backward()
        theirs.step()

    with tempfile.TemporaryDirectory() as path:
        run = dist_repro.Run(path, {"model": net})
        contenders = {"ours": functools.partial(virtual_step, run, ranks, net, ours, x), "stock": stock}
        seconds = alternate(
            contenders, rounds=max(2, args.rounds // local), settle=settle, prepare=models.choose_kernels
        )
    if job.rank == 0:
        report(
            f"{local} virtual rank(s) on each of {job.world_size} processes / DDP", seconds["ours"], seconds["stock"]
        )


if __name__ == "__main__":
    options = start(__spec__.name, arguments(__doc__, 100))
    measure(options, 1)
    measure(options, 4)
    dist.destroy_process_group()
