"""An epoch of small augmented images, with Python's and NumPy's generators copied as bytes, and without that."""

import argparse
import random
from collections import deque
from unittest import mock

import torch

import dist_repro
from benchmarks.timing import alternate, report
from dist_repro.rng import host_generators


class Images(torch.utils.data.Dataset):
    """A random crop and flip of 32 by 32 pixels, as for CIFAR."""

    def __init__(self):
        self.pixels = torch.randint(256, (2560, 3, 40, 40), dtype=torch.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        top, left = random.randrange(9), random.randrange(9)
        image = self.pixels[index, :, top : top + 32, left : left + 32]
        return (image.flip(2) if random.random() < 0.5 else image).float().div(255).sub(0.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    dist_repro.init(0)
    loader = dist_repro.torch.DataLoader(Images(), batch_size=128, shuffle=True)

    def through_calls():
        with mock.patch.object(host_generators, "_numpy_windows", lambda bits: None):  # noqa: SIM117
            with mock.patch.object(host_generators, "_python_window", lambda: None):
                deque(loader, 0)

    seconds = alternate({"bytes": lambda: deque(loader, 0), "calls": through_calls}, rounds=parser.parse_args().rounds)
    report("copied as bytes / through their own calls", seconds["bytes"], seconds["calls"])


if __name__ == "__main__":
    main()
