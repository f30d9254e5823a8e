"""`dist-repro diff` on files of each shape, at a usual size and at ten times that: its CPU time and peak memory."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

#: The elements of one tensor, which make 4 MiB.
ELEMENTS = 1 << 20


def write(kind, count, last, path):
    """Two files that are written with other values of `last` differ only in their last value."""
    import safetensors.torch
    import torch
    import torch.distributed.checkpoint as dcp

    size = {"small tensors": 16, "views of one storage": 5000, "numbers in a list": 1, "objects in a set": 1}
    flat = torch.ones(count * size.get(kind, ELEMENTS))
    flat[-1] = last
    if kind == "numbers in a list":
        return torch.save(flat.tolist(), path)
    if kind == "objects in a set":
        return torch.save({Path(f"{index}-{value}") for index, value in enumerate(flat.tolist())}, path)
    parts = flat.view(count, -1)
    state = {f"p{index}": part if kind.startswith("views") else part.clone() for index, part in enumerate(parts)}
    if kind.endswith("distributed.checkpoint"):
        warnings.simplefilter("ignore")  # that there is one process
        dcp.save(state, checkpoint_id=path)
        return None
    return (safetensors.torch.save_file if kind.endswith("safetensors") else torch.save)(state, path)


USUAL = {
    "4 MiB tensors": 25,
    "4 MiB tensors in safetensors": 25,
    "4 MiB tensors in torch.distributed.checkpoint": 25,
    "small tensors": 2000,
    "views of one storage": 2000,
    "numbers in a list": 300_000,
    "objects in a set": 5000,
}


def timed(*paths):
    process = subprocess.Popen([sys.executable, "-m", "dist_repro", "diff", *paths], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 1
    return f"{usage.ru_utime + usage.ru_stime:.2f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def main():
    # A child's peak memory starts from its parent's, so another process writes the files.
    with multiprocessing.get_context("spawn").Pool(1) as writer:
        for kind, usual in USUAL.items():
            for count in (usual, 10 * usual):
                with tempfile.TemporaryDirectory() as folder:
                    paths = Path(folder, "a"), Path(folder, "b")
                    writer.starmap(write, [(kind, count, last, path) for last, path in enumerate(paths)])
                    print(f"{count:,} {kind}: {timed(*paths)}", flush=True)


if __name__ == "__main__":
    main()
