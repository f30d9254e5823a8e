"""The CNN of digits.py with Horovod's DistributedOptimizer.

RANKS=3 launch/horovodrun.sh examples/horovod_torch.py runs/horovod-torch
"""

import hashlib
import sys

import horovod.torch as hvd
import torch
from digits import Augmented, accuracy, build_model
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset, random_split

import dist_repro
from dist_repro.torch import DataLoader


def main(path):
    job = dist_repro.init(1234)  # first, so that it can turn tensor fusion off
    hvd.init()
    digits = load_digits()
    images = TensorDataset(torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target))
    with dist_repro.shared("setup"):  # equal weights everywhere, so nothing needs a broadcast
        train, held_out = random_split(images, [0.8, 0.2])
        model = build_model()
    optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), lr=5e-3), model.named_parameters())
    loader = DataLoader(Augmented(train), batch_size=16, shuffle=True)

    run = dist_repro.Run(path, {"model": model, "optimizer": optimizer, "loader": loader}, save_every=25)
    if run.resume() and job.rank == 0:
        print(f"resumed at step {run.steps_done}")
    for _ in range(loader.epoch, 3):
        for x, y in run.steps(loader):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    run.save()

    if job.rank == 0:
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        print(f"held-out accuracy: {accuracy(model, held_out, 'cpu'):.4f}")
        print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
