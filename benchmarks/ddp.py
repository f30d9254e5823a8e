"""A pinned, traced, deterministic DDP step inside `run.step()` beside stock DDP with torch's default kernels."""

import tempfile

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from benchmarks import models
from benchmarks.ranks import arguments, settle, start
from benchmarks.timing import alternate, report


def measure(args, name):
    (_, stock), (model, pinned) = (models.trainer(name, args.device, DistributedDataParallel) for _ in range(2))
    with tempfile.TemporaryDirectory() as path:
        contenders = {"ours": dist_repro.Run(path, {"model": model}).step()(pinned), "stock": stock}
        seconds = alternate(contenders, rounds=args.rounds, settle=settle, prepare=models.choose_kernels)
    if dist.get_rank() == 0:
        report(f"{name} on {args.ranks} ranks: ours / stock DDP", seconds["ours"], seconds["stock"])


if __name__ == "__main__":
    options = start(__spec__.name, arguments(__doc__, 100))
    measure(options, "transformer")
    measure(options, "CNN")
    dist.destroy_process_group()
