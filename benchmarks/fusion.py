"""A Horovod step after `init`, with `groups=` and without, beside a step of stock Horovod with its tensor fusion.

A process keeps the settings that Horovod first read, so each round launches both sides again.
"""

import json
import os
import subprocess
import sys

from benchmarks.timing import alternate, report

ROUNDS = 8
#: By side, what each of its optimizers passes as `groups`. In torch, Horovod's hooks take longer for a large group.
GROUPS = {"ours": {"groups=20": 20, "groups=2": 2, "no groups": None}, "stock": {"fusion": None}}


def measure(side):
    """Print the lower quartile of a step's seconds, by model and optimizer."""
    import horovod.torch as hvd
    import torch

    import dist_repro
    from benchmarks import models

    if side == "ours":
        dist_repro.init(0)
    hvd.init()

    def step_seconds(name, build, x, steps, groups):
        model = build()
        named = model.named_parameters(prefix=name)
        optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters()), named, groups=groups)

        def update():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return sorted(alternate({"step": update}, rounds=steps)["step"])[steps // 4]

    def many_small():
        return torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(100)))

    cases = {
        "200 tiny tensors": (many_small, torch.ones(8, 32), 25),
        "transformer": (models.transformer, models.batch("cpu"), 3),
    }
    seconds = {
        title: {name: step_seconds(f"{title} {name}", *case, groups) for name, groups in GROUPS[side].items()}
        for title, case in cases.items()
    }
    if hvd.rank() == 0:
        print(json.dumps(seconds))


def main():
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HOROVOD_")}
    variables["OMP_NUM_THREADS"] = "1"
    variables["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"  # or waiting ranks spin on the cores that training needs
    rounds = {side: [] for side in GROUPS}
    for index in range(ROUNDS):
        for side in list(GROUPS)[:: -1 if index % 2 else 1]:
            command = ["mpirun", "-np", "2", sys.executable, "-m", __spec__.name, side]
            rounds[side].append(json.loads(subprocess.check_output(command, env=variables).splitlines()[-1]))
    for title in rounds["stock"][0]:
        for name in GROUPS["ours"]:
            ours, stock = (
                [one[title][name] for one in rounds["ours"]],
                [one[title]["fusion"] for one in rounds["stock"]],
            )
            report(f"{name} / stock fusion, {title}", ours, stock)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if "PMI_RANK" in os.environ else main()
