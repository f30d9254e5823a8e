"""A step on virtual ranks over FSDP2, beside stock FSDP2 doing the same micro-batches, in time and in peak memory."""

import copy
import functools
import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dist_repro
from benchmarks import models
from benchmarks.ranks import arguments, settle, start
from benchmarks.timing import alternate, report
from benchmarks.virtual_memory import peak_bytes
from dist_repro.torch import VirtualRanks

LOCAL = 4


def peak(step, model, optimizer, device):
    """The sharded weights and moments, and the most that a step allocates besides."""
    optimizer.zero_grad()
    resident = 3 * sum(parameter.to_local().nbytes for parameter in model.parameters())
    if device == "cpu":
        return resident + peak_bytes(step)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return resident + torch.cuda.max_memory_allocated() - before


def main(args):
    job, x = dist_repro.current(), models.batch(args.device)
    with dist_repro.shared("setup"):
        net = models.transformer().to(args.device)
    other, mesh = copy.deepcopy(net), init_device_mesh(args.device, (job.world_size,))
    for part in (*net.layers, net, *other.layers, other):
        fully_shard(part, mesh=mesh)
    ranks = VirtualRanks(LOCAL * job.world_size, net)
    ours, theirs = (torch.optim.AdamW(model.parameters()) for model in (net, other))

    def stock(synchronise):
        theirs.zero_grad()
        for index in range(LOCAL):
            other.set_requires_gradient_sync(synchronise or index == LOCAL - 1)
            other(x).square().mean().backward()
        theirs.step()

    def virtual():
        with run.step():
            ours.zero_grad()
            for _ in ranks.each():
                net(x).square().mean().backward()
            ours.step()

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(paths := [own])
        run = dist_repro.Run(os.path.join(paths[0], "run"), {"model": net})
        others = {"synchronising each": functools.partial(stock, True), "no_sync": functools.partial(stock, False)}
        rounds = max(2, args.rounds // LOCAL)
        seconds = alternate({"ours": virtual, **others}, rounds=rounds, settle=settle, prepare=models.choose_kernels)
        our_peak = peak(virtual, net, ours, args.device)
        for name, step in others.items():
            ratio = our_peak / peak(step, other, theirs, args.device)
            if job.rank == 0:
                report(f"{LOCAL} virtual ranks on each of {job.world_size} / {name}", seconds["ours"], seconds[name])
                print(f"peak memory / {name}: {ratio:.3f}")
        run.close()
        settle()


if __name__ == "__main__":
    main(start(__spec__.name, arguments(__doc__, 100)))
    dist.destroy_process_group()
