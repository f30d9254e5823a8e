"""A Horovod step with tensor fusion off, beside one with it on.

Horovod reads the setting as it starts, so each round starts it again.
"""

import os
import subprocess
import sys

from benchmarks.timing import alternate, report

THRESHOLDS = {"off": "0", "on": str(128 << 20)}


def main():
    if "PMI_RANK" not in os.environ:
        os.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"  # or waiting ranks spin on the cores that training needs
        sys.exit(subprocess.call(["mpirun", "-np", "2", sys.executable, "-m", __spec__.name]))

    import horovod.torch as hvd
    import torch
    from mpi4py import MPI  # it then owns MPI, which outlives hvd.shutdown()

    from benchmarks import models

    torch.set_num_threads(1)

    def step_seconds(threshold, build, x):
        os.environ["HOROVOD_FUSION_THRESHOLD"] = threshold
        hvd.init()
        model = build()
        optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters()), model.named_parameters())

        def update():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        seconds = sorted(alternate({"step": update}, rounds=5)["step"])[2]
        hvd.shutdown()
        return seconds

    def many_small():
        return torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(100)))

    cases = {
        "transformer": (models.transformer, models.batch("cpu")),
        "200 tiny tensors": (many_small, torch.ones(8, 32)),
    }
    for title, case in cases.items():
        seconds = {name: [] for name in THRESHOLDS}
        for index in range(10):
            for name in list(THRESHOLDS)[:: -1 if index % 2 else 1]:
                seconds[name].append(step_seconds(THRESHOLDS[name], *case))
        if MPI.COMM_WORLD.rank == 0:
            report(f"fusion off / on, {title}", seconds["off"], seconds["on"])


if __name__ == "__main__":
    main()
