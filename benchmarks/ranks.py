"""Starts the benchmarks that train, in one process or on several ranks."""

import argparse
import os
import subprocess
import sys

import torch
import torch.distributed as dist

import dist_repro


def arguments(description, rounds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--device", default="cpu", help="with cuda, ranks use NCCL if each has a card")
    return parser


def relaunch(module, ranks):
    """Run a benchmark again under torchrun, with this process's arguments."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    sys.exit(subprocess.call([*launcher, "-m", module, *sys.argv[1:]], env={"OMP_NUM_THREADS": "1", **os.environ}))


def start(module, parser):
    """Parse the arguments, and become one of several ranks."""
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        relaunch(module, args.ranks)
    job = dist_repro.init(0)
    cards = torch.cuda.device_count() if args.device == "cuda" else 0
    if cards:
        torch.cuda.set_device(job.local_rank % cards)
    dist.init_process_group("nccl" if cards >= args.ranks else "gloo")
    if job.rank == 0 and 0 < cards < args.ranks:
        print("The ranks share a card over gloo, so these figures say nothing of NCCL.")
    return args


def settle():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.barrier()
