"""Saving and loading beside `torch.save` with fsync and beside DCP. Each save makes new files."""

import argparse
import itertools
import os
import resource
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import dist_repro
from benchmarks.timing import alternate, report


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def torch_save(model, path):
    with open(path, "wb") as file:
        torch.save(model.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())


def drop_from_cache(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(folder, megabytes, rounds, device):
    model = nn.ParameterList(torch.randn(1_000_000, device=device) for _ in range(megabytes // 4))
    run = dist_repro.Run(folder / "run", {"model": model}, keep=None)
    names = (folder / "theirs" / str(number) for number in itertools.count())

    def clear(_=None):
        for part in (folder / "theirs", folder / "run" / "checkpoints"):
            shutil.rmtree(part, ignore_errors=True)
            part.mkdir()
        os.sync()

    before = peak_memory()
    run.save()
    print(f"extra memory of a blocking save: {(peak_memory() - before) / megabytes / 1e6:.1%}")

    savers = {
        "ours": run.save,
        "torch": lambda: torch_save(model, next(names)),
        "dcp": lambda: dcp.save(model.state_dict(), checkpoint_id=next(names), no_dist=True),
    }
    saves = alternate(savers, rounds=rounds, prepare=clear)
    report("save / torch.save with fsync", saves["ours"], saves["torch"])
    report("save / DCP", saves["ours"], saves["dcp"])

    clear()
    run.save()
    torch_save(model, single := next(names))
    dcp.save(model.state_dict(), checkpoint_id=(sharded := next(names)), no_dist=True)
    loaders = {
        "load": lambda: dist_repro.load(run.path),
        "torch": lambda: torch.load(single, weights_only=True),
        "resume": run.resume,
        "into model": lambda: model.load_state_dict(torch.load(single, weights_only=True)),
        "dcp": lambda: dcp.load(model.state_dict(), checkpoint_id=sharded, no_dist=True),
    }
    for cache, prepare in [("cached", lambda _: None), ("not cached", lambda _: drop_from_cache(folder))]:
        loads = alternate(loaders, rounds=rounds, prepare=prepare)
        report(f"load / torch.load, {cache}", loads["load"], loads["torch"])
        report(f"resume / torch.load and load_state_dict, {cache}", loads["resume"], loads["into model"])
        report(f"resume / DCP, {cache}", loads["resume"], loads["dcp"])

    def wait_and_clear(_):
        while not any(folder.glob("run/checkpoints/step-*")):
            time.sleep(0.01)
        time.sleep(0.1)
        clear()

    stalls = alternate(
        {"background": lambda: run.save(background=True), "blocking": run.save}, rounds=rounds, prepare=wait_and_clear
    )
    run.save()
    report("stall of a background save / a blocking one", stalls["background"], stalls["blocking"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", help="on the disk to measure")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    dist_repro.init(0)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        measure(Path(folder), args.megabytes, args.rounds, args.device)


if __name__ == "__main__":
    main()
