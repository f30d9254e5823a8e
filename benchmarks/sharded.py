"""A step on virtual ranks over FSDP2, beside stock FSDP2 doing the same micro-batches, in time or in peak memory."""

import copy
import functools
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dist_repro
from benchmarks import models
from benchmarks.ranks import arguments, settle, start
from benchmarks.timing import alternate, report
from benchmarks.virtual import virtual_step
from dist_repro.torch import VirtualRanks

LOCAL = 4


def _status(name):
    return int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def peak(step, model, optimizer, device):
    """The sharded weights and moments, and the most that a step takes besides."""
    step()
    optimizer.zero_grad()
    settle()
    resident = 3 * sum(parameter.to_local().nbytes for parameter in model.parameters())
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status("VmRSS")
        step()
        return resident + _status("VmHWM") - before
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return resident + torch.cuda.max_memory_allocated() - before


def main(args):
    job, x = dist_repro.current(), models.batch(args.device)
    x = x[:1] if args.memory else x  # or activations would hide the gradients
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

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(paths := [own])
        run = dist_repro.Run(os.path.join(paths[0], "run"), {"model": net})
        virtual = functools.partial(virtual_step, run, ranks, net, ours, x)
        others = {"synchronising each": functools.partial(stock, True), "no_sync": functools.partial(stock, False)}
        if args.memory:
            our_peak = peak(virtual, net, ours, args.device)
            for name, step in others.items():
                theirs_peak = peak(step, other, theirs, args.device)
                print(
                    f"rank {job.rank}, peak / {name}: {our_peak / theirs_peak:.3f} ({theirs_peak >> 20} MiB)\n", end=""
                )
        else:
            rounds, every = max(2, args.rounds // LOCAL), {"ours": virtual, **others}
            seconds = alternate(every, rounds=rounds, settle=settle, prepare=models.choose_kernels)
            for name in others if job.rank == 0 else ():
                report(f"{LOCAL} virtual ranks on each of {job.world_size} / {name}", seconds["ours"], seconds[name])
        run.close()
        settle()


if __name__ == "__main__":
    parser = arguments(__doc__, 100)
    parser.add_argument("--memory", action="store_true")
    if "--memory" in sys.argv:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"  # so that the ranks' freed tensors leave their resident memory
    main(start(__spec__.name, parser))
    dist.destroy_process_group()
