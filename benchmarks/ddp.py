"""A pinned, traced DDP step inside `run.step()` beside a stock one. Both have deterministic algorithms on."""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from benchmarks import models
from benchmarks.timing import alternate, relaunch, report


def start(module, description):
    """Parse the arguments, and become one of several ranks."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--device", default="cpu", help="with cuda, the ranks share the card over gloo")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        relaunch(module, args.ranks)
    dist_repro.init(0)
    dist.init_process_group("gloo")
    return args


def settle():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.barrier()


def main():
    args, job = start(__spec__.name, __doc__), dist_repro.current()
    x = models.batch(args.device)

    def trainer():
        model = DistributedDataParallel(models.transformer().to(args.device))
        optimizer = torch.optim.AdamW(model.parameters())

        def update():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return model, update

    (_, stock), (model, pinned) = trainer(), trainer()
    with tempfile.TemporaryDirectory() as path:
        run = dist_repro.Run(path, {"model": model})
        seconds = alternate({"ours": run.step()(pinned), "stock": stock}, rounds=args.rounds, settle=settle)
    if job.rank == 0:
        report(f"pinned and traced / stock DDP step, {job.world_size} ranks", seconds["ours"], seconds["stock"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
