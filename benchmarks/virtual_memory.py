"""Peak tensor memory of a step on virtual ranks, beyond plain accumulation's, in copies of the gradients."""

import argparse
import math
import os

import torch
from torch.profiler import ProfilerActivity, profile

import dist_repro
from benchmarks.ranks import relaunch
from dist_repro.torch import VirtualRanks
from dist_repro.torch.reduction.p2p import GroupChannel


def peak_bytes(step):
    """From the allocator's own events, over three steps, so that buffers kept between steps count."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(3):
            step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--ranks", type=int, default=1)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        relaunch(__spec__.name, args.ranks)

    GroupChannel.thread_safe = False  # the profiler sees only this thread; the allocations are the same
    job = dist_repro.init(0)
    plain, net = (torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(32))) for _ in range(2))
    ranks = VirtualRanks(args.count, net)
    local = len(list(ranks.each()))

    def step(model, turns):
        model.zero_grad()
        for _ in turns:
            model(torch.ones(1, 512)).sum().backward()

    extra = peak_bytes(lambda: step(net, ranks.each())) - peak_bytes(lambda: step(plain, range(local)))
    copies = extra / sum(parameter.numel() * 4 for parameter in net.parameters())
    print(
        f"process {job.rank}, {local} virtual ranks: {copies:.2f} copies; log2 + 2 is {math.log2(local) + 2:.2f}\n",
        end="",
    )


if __name__ == "__main__":
    main()
