"""The smallest use of dist_repro: a stock DataLoader, and RNG state inside your own `torch.save`.

It repeats exactly, and on 1 or 2 ranks it resumes exactly at the end of an epoch.
docs/pytorch.md says what needs `Run` instead.

    torchrun --standalone --nproc-per-node 2 examples/stock_loader.py runs/stock.pt
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import dist_repro


class NoisyDigits(Dataset):
    def __init__(self):
        self.images, self.labels = load_digits(return_X_y=True)
        self.rng = np.random.default_rng()  # unseeded: worker_init keys it

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return (self.images[index] / 16 + self.rng.normal(0, 0.05, 64)).astype(np.float32), self.labels[index]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()

    job = dist_repro.init(1234)
    dist.init_process_group("gloo")
    # DDP gives every rank the weights of rank 0.
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    dataset = NoisyDigits()
    sampler = DistributedSampler(dataset, seed=dist_repro.derive_seed("order", bits=32))
    loader = DataLoader(dataset, 32, sampler=sampler, num_workers=2, worker_init_fn=dist_repro.worker_init)

    first_epoch = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        dist_repro.restore_rng_state(saved["rng"])
        first_epoch = saved["epochs"]

    for epoch in range(first_epoch, args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        rng = dist_repro.gather_rng_state()  # on every rank
        if job.rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "rng": rng, "epochs": epoch + 1}
            partial = args.checkpoint.with_suffix(".partial")
            partial.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state, partial)
            partial.replace(args.checkpoint)

    if job.rank == 0:
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
