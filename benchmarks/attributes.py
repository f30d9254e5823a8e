"""Saving and resuming large state in an object's attributes, beside a plain array of as many bytes in `state`.

Each launch is a forked process, so its peak memory is its own. Times are those of the processor.
"""

import collections
import multiprocessing
import resource
import statistics
import tempfile
import time

import numpy as np

import dist_repro
from benchmarks.ranks import arguments

Transition = collections.namedtuple("Transition", "before after reward")
MEGABYTES = 400


class Holder:
    def __init__(self, value):
        self.value = value


def transitions(count, size):
    frames = [np.full(size // 4, index, "f") for index in range(count + 1)]
    return [Transition(before, after, 0.5) for before, after in zip(frames, frames[1:])]


def fill(array):
    array[:] = np.float32(1)


#: By name: the bytes of its values, what a launch builds, and what its first step does to that.
KINDS = {
    "an array": (MEGABYTES << 20, lambda: np.zeros(MEGABYTES << 18, "f"), fill),
    "a list of a million numbers": (8 << 20, list, lambda held: held.extend(np.random.rand(1 << 20).tolist())),
    "a deque of 50,000 transitions": (
        MEGABYTES << 20,
        collections.deque,
        lambda held: held.extend(transitions(50_000, (MEGABYTES << 20) // 50_000)),
    ),
}


def launch(path, name, is_plain):
    """The seconds of a resume or a save, and the growth of the peak memory, in units of the state's bytes."""
    size, build, change = KINDS[name]
    dist_repro.init(0)
    held = np.zeros(size // 4, "f") if is_plain else build()
    run = dist_repro.Run(path, {"held": held if is_plain else Holder(held)}, exempt="held")
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    if not run.resume():
        with run.step():
            (fill if is_plain else change)(held)
        began = time.process_time()
        run.save()
    seconds = time.process_time() - began
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / size


def search(count):
    """The seconds to note so many objects, and to find that one has changed."""
    dist_repro.init(0)
    groups = Holder([Holder([Holder(0) for _ in range(10)]) for _ in range(count // 10)])
    chain = None
    for _ in range(count):
        chain = Holder(chain)
    with tempfile.TemporaryDirectory(dir=".") as path:
        began = time.process_time()
        with dist_repro.Run(path, {"held": Holder([groups, chain])}, exempt=["groups", "chain"]) as run, run.step():
            groups.value[-1].value[0].value += 1
        return time.process_time() - began


def main():
    rounds = range(arguments(__doc__, 3).parse_args().rounds)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as fresh:
        for name in KINDS:
            found = collections.defaultdict(list)
            for is_plain in (kind for _ in rounds for kind in (False, True)):
                with tempfile.TemporaryDirectory(dir=".") as path:
                    for work in "save", "resume":
                        found[work, is_plain].append(fresh.apply(launch, (path, name, is_plain)))
            for work in "save", "resume":
                (seconds, peak), (plain, _) = (map(statistics.median, zip(*found[work, one])) for one in (False, True))
                print(f"a {work} of {name} / a plain array: {seconds / plain:.2f} ({seconds:.2f} s), memory {peak:.2f}")
        few, many = (min(fresh.apply(search, (count,)) for _ in rounds) for count in (5_000, 50_000))
        print(f"a search through 100,000 objects / through 10,000: {many / few:.1f}, in {many:.1f} s")


if __name__ == "__main__":
    main()
