"""Memory and time from a resume to the first batch, by dataset size and position."""

import tracemalloc
from functools import partial

import dist_repro
from benchmarks.timing import alternate, report
from dist_repro.torch import DataLoader

BATCH = 64


def first_batch(size, fraction):
    loader = DataLoader(range(size), batch_size=BATCH, shuffle=True)
    loader.load_state_dict({**loader.state_dict(), "position": int(size * fraction) // BATCH})
    return next(iter(loader))


def peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main():
    dist_repro.init(0)
    base = "10^6 items at 0%"
    cases = {
        f"10^{power} items at {fraction:.0%}": partial(first_batch, 10**power, fraction)
        for power, fraction in [(6, 0), (6, 0.9), (9, 0), (9, 0.9)]
    }
    seconds = alternate(cases, rounds=100)
    peaks = {name: peak_bytes(case) for name, case in cases.items()}
    for name in list(cases)[1:]:
        report(f"time, {name} / {base}", seconds[name], seconds[base])
        print(f"memory, {name} / {base}: {peaks[name] / peaks[base]:.3f} ({peaks[name] / 1e3:.0f} kB)")


if __name__ == "__main__":
    main()
