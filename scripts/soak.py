"""Kill a job of 3 ranks with SIGKILL at random moments, resume it each time, and compare it with an unbroken run."""

import argparse
import hashlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import torch
import torch._dynamo  # init() imports it. Here that is paid once, and not by every forked rank.
import torch.distributed as dist
from torch import nn

import dist_repro
from tests.harness.processes import free_port

RANKS = 3
FORK = multiprocessing.get_context("fork")


def train(rank, port, path, total, background, progress):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    warnings.simplefilter("error", dist_repro.ReproWarning)  # such as for damage, or a step that repeats wrongly
    dist_repro.init(5, timeout=120)
    dist.init_process_group("gloo")
    with dist_repro.shared("setup"):
        data = torch.randn(84, 64)
        net = nn.Sequential(nn.Linear(64, 1031), nn.BatchNorm1d(1031), nn.Dropout(0.2), nn.Linear(1031, 64))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = dist_repro.torch.DataLoader(data, batch_size=4, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    run = dist_repro.Run(path, state, save_every=2, keep=1, background=background)
    run.resume()
    progress.value = run.steps_done
    while run.steps_done < total:
        for x in run.steps(loader):
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
            progress.value = run.steps_done
    run.save()
    dist.destroy_process_group()


def start(path, total, background=False):
    port = free_port()
    progress = FORK.RawValue("q", -1)
    ranks = [FORK.Process(target=train, args=(rank, port, path, total, background, progress)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    return ranks, progress


def kill(ranks):
    for process in ranks:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    for process in ranks:
        process.join()


def wait_until(condition, ranks):
    while not condition():
        if any(process.exitcode for process in ranks):
            kill(ranks)
            sys.exit("A rank failed by itself.")
        time.sleep(0.005)


def finish(path, total):
    ranks, _ = start(path, total)
    wait_until(lambda: all(process.exitcode == 0 for process in ranks), ranks)
    digest = hashlib.sha256()
    for file in sorted(max(path.glob("checkpoints/step-*")).iterdir()):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="chooses the moments")
    args = parser.parse_args()
    choose, in_a_save, furthest = random.Random(args.seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "killed")
        for count in range(1, args.kills + 1):
            ranks, progress = start(path, sys.maxsize, background=choose.random() < 0.5)
            try:
                # Most get further than any before, however slow the machine. The rest die as they start or resume.
                goal = choose.choices([-1, 0, furthest + 1], [1, 3, 6])[0]
                wait_until(lambda progress=progress, goal=goal: progress.value >= goal, ranks)
                moment = time.monotonic() + choose.uniform(0, 0.4)
                wait_until(lambda moment=moment: time.monotonic() > moment, ranks)
            finally:
                kill(choose.sample(ranks, RANKS))
            in_a_save += any(path.glob("checkpoints/.*"))
            furthest = max(furthest, progress.value)
            print(f"kill {count} of {args.kills}, at step {furthest}", flush=True)
        resumed, straight = finish(path, furthest + 10), finish(Path(scratch, "straight"), furthest + 10)
    print(f"{in_a_save} kills left an unfinished save behind.\nkilled:   {resumed}\nstraight: {straight}")
    if resumed != straight:
        sys.exit("The last checkpoint DIFFERS from the unbroken run's.")
    print("The last checkpoint is equal to straight's, byte for byte.")


if __name__ == "__main__":
    main()
