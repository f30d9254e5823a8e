"""A periodic save of 50 MB from a script with many names or a large dataset in reach, beside one with neither."""

import statistics
import tempfile
import time

import numpy as np
import torch

import dist_repro
from benchmarks.ranks import arguments
from benchmarks.timing import report

SCRIPT = """
{set_up}
def train(run, weights):
    count = 0
    for step in run.steps(10**9):
        count += 1
        weights[step] += {use}
        yield
"""
NAMES = "\n".join(f"name_{n} = {[n, n / 3, str(n), [n]][n % 4]!r}" for n in range(10_000))
SCRIPTS = {
    "plain": ("", "1"),
    "10,000 names": (NAMES, "name_4"),
    "an array of 400 MB": ("data = np.ones((100_000, 1000), 'f')", "data[step, 0]"),
    "a tensor of 400 MB": ("data = torch.ones(100_000, 1000)", "float(data[step, 0])"),
    "a list of a million rows": ("data = [(n, 'text') for n in range(10**6)]", "data[step][0]"),
}


def start(path, set_up, use):
    """An iterator, of which each item is a step and its save. The first, which notes the variables, is taken."""
    weights, names = np.random.rand(50_000_000 // 8), {"__name__": "script", "np": np, "torch": torch}
    exec(SCRIPT.format(set_up=set_up, use=use), names)
    steps = names["train"](dist_repro.Run(path, {"weights": weights}, save_every=1, keep=1, stop_on=()), weights)
    next(steps), next(steps)
    return steps


def timed(steps):
    began = time.perf_counter()
    next(steps)
    return time.perf_counter() - began


def main():
    args = arguments(__doc__, 15).parse_args()
    dist_repro.init(0)
    for name in list(SCRIPTS)[1:]:
        seconds = {"plain": [], name: []}
        for round_ in range(args.rounds):
            for which in sorted(seconds, reverse=round_ % 2):
                with tempfile.TemporaryDirectory(dir=".") as path:
                    steps = start(path, *SCRIPTS[which])
                    seconds[which].append(statistics.median(timed(steps) for _ in range(5)))
                    steps.close()
        report(f"a save with {name} / without", seconds[name], seconds["plain"])


if __name__ == "__main__":
    main()
