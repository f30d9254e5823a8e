"""Time and memory over 100,000 traced steps of pinned DDP with our loader, saving every 1,000.

The machine's speed drifts, so each stretch of steps is timed against a stretch of stock DDP that follows it.
"""

import itertools
import tempfile
import time

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from benchmarks.ranks import arguments, settle, start
from benchmarks.timing import report

STRETCH, STOCK_STEPS = 1000, 100


def trainer(device):
    model = DistributedDataParallel(torch.nn.Linear(16, 4).to(device))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def update(x):
        optimizer.zero_grad()
        loss = model(x.to(device)).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return {"model": model, "optimizer": optimizer}, update


def main():
    args = start(__spec__.name, arguments(__doc__, 100))
    with dist_repro.shared("setup"):
        data = torch.randn(6000, 16)
    (state, update), (_, stock) = trainer(args.device), trainer(args.device)
    loader = dist_repro.torch.DataLoader(data, batch_size=4, shuffle=True)
    batches, process = itertools.chain.from_iterable(itertools.repeat(loader)), psutil.Process()
    ours, theirs, held = [], [], []
    with tempfile.TemporaryDirectory() as path:
        run = dist_repro.Run(path, {**state, "loader": loader}, save_every=STRETCH)
        for _ in range(args.rounds):
            began = time.perf_counter()
            for x in run.steps(itertools.islice(batches, STRETCH)):
                run.log(loss=update(x))
            settle()
            middle = time.perf_counter()
            for _ in range(STOCK_STEPS):
                stock(data[:4])
            settle()
            ours.append((middle - began) / STRETCH)
            theirs.append((time.perf_counter() - middle) / STOCK_STEPS)
            held.append((process.memory_info().rss / 2**20, process.num_fds(), process.num_threads()))
        run.close()
    tenth = max(2, args.rounds // 10)
    for first in (0, args.rounds - tenth) if dist.get_rank() == 0 else ():
        span = slice(first, first + tenth)
        report(f"steps {first * STRETCH:,} to {span.stop * STRETCH:,}: ours / a bare step", ours[span], theirs[span])
        print("  then {:.1f} MiB resident, {} open files, {} threads".format(*held[span.stop - 1]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
