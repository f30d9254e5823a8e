"""An epoch of shuffled 7 µs samples in batches of 64, fingerprinted for the trace, beside the stock loader's."""

import statistics
import tempfile
import timeit
from collections import deque

import torch

import dist_repro
from benchmarks.ranks import arguments, settle
from benchmarks.timing import alternate, report
from dist_repro.rng import dataset_generators, derivations

BATCHES, BATCH, SAMPLE_SECONDS = 250, 64, 7e-6


class Samples(torch.utils.data.Dataset):
    """A row and a label, with as much counting added as brings a sample to 7 µs here."""

    def __init__(self):
        self.rows, self.work = torch.randn(BATCHES * BATCH, 64), 0
        alone = self.seconds()
        self.work = 1000
        self.work = int(self.work * (SAMPLE_SECONDS - alone) / (self.seconds() - alone))
        print(f"a sample takes {self.seconds() * 1e6:.1f} µs")

    def seconds(self):
        return statistics.median(timeit.repeat(lambda: self[0], number=500, repeat=400)) / 500

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        sum(range(self.work))
        return self.rows[index], index % 10


def measure(args, data, workers, trace=True):
    options = {"batch_size": BATCH, "shuffle": True, "num_workers": workers, "pin_memory": args.device != "cpu"}
    ours, stock = dist_repro.torch.DataLoader(data, **options), torch.utils.data.DataLoader(data, **options)
    with tempfile.TemporaryDirectory() as path:
        run = dist_repro.Run(path, {"loader": ours}, trace=trace)  # batches are fingerprinted while it lives
        contenders = {"ours": lambda: deque(ours, 0), "stock": lambda: deque(stock, 0)}
        seconds = alternate(contenders, rounds=args.rounds, settle=settle)
        run.close()
    report(f"an epoch with {workers} workers, {trace=}: ours / stock", seconds["ours"], seconds["stock"])


def measure_floor(args, data):
    """The least that batches with streams of their own can cost: the stock loader, with only the generators' part."""
    stock = torch.utils.data.DataLoader(data, batch_size=BATCH, shuffle=True)

    def seeded():
        batches = iter(stock)
        for position in range(BATCHES):
            with dataset_generators.preserved([]):
                dataset_generators.rekey([], derivations.batch(bytes(32), position))
                next(batches)

    seconds = alternate({"seeded": seeded, "stock": lambda: deque(stock, 0)}, rounds=args.rounds)
    report("the stock loader with only our seeding of each batch / without", seconds["seeded"], seconds["stock"])


if __name__ == "__main__":
    parsed = arguments(__doc__, 40).parse_args()
    dist_repro.init(0)
    samples = Samples()
    measure(parsed, samples, 0)
    measure(parsed, samples, 0, trace=False)
    measure(parsed, samples, 2)
    measure_floor(parsed, samples)
