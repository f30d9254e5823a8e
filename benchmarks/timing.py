"""Times contenders in turn within one run, so that a ratio does not depend on the machine's mood."""

import statistics
import time


def alternate(contenders, *, rounds, calls=1, settle=lambda: None, prepare=lambda name: None):
    """Seconds per call for each name and round. The order flips each round, and the first two warm up.

    `prepare(name)` is not timed.
    """
    seconds = {name: [] for name in contenders}
    for index in range(rounds + 2):
        for name in list(contenders)[:: -1 if index % 2 else 1]:
            prepare(name)
            settle()
            start = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            settle()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: values[2:] for name, values in seconds.items()}


def report(title, ours, theirs):
    """The median of the ratios by round, with their quartiles."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(ours, theirs)], n=4)
    times = " against ".join(f"{statistics.median(side) * 1e3:.4g} ms" for side in (ours, theirs))
    print(f"{title}: {middle:.3f} (quartiles {low:.3f} to {high:.3f}; {times})", flush=True)
