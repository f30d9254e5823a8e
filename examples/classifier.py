"""An image classifier with albumentations, mixup, a weighted sampler and an EMA, on an unbalanced part of the digits.

torchrun --standalone --nproc-per-node 3 examples/classifier.py runs/classifier
"""

import argparse
import hashlib
import os

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # it would ask the network for a newer release

import albumentations
import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import Dataset, WeightedRandomSampler

import dist_repro
from dist_repro.torch import DataLoader


class Digits(Dataset):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels
        self.transform = albumentations.Compose(
            [albumentations.Affine(rotate=(-10, 10), p=0.5), albumentations.RandomBrightnessContrast(p=0.5)]
        )

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(image=self.images[index])["image"][None], self.labels[index]


def mixup(x, y):
    share, other = np.random.beta(0.4, 0.4), torch.randperm(len(x))
    targets = nn.functional.one_hot(y, 10).float()
    return share * x + (1 - share) * x[other], share * targets + (1 - share) * targets[other]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="the run's directory")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args(argv)
    job = dist_repro.init(1234)
    if job.world_size > 1 and not dist.is_initialized():
        dist.init_process_group("gloo")

    digits = load_digits()
    images, labels = (digits.images / 16).astype(np.float32), digits.target
    train = np.array([index for index in range(1400) if labels[index] < 5 or index % 4 == 0])
    sampler = WeightedRandomSampler(1 / np.bincount(labels[train])[labels[train]], len(train))
    loader = DataLoader(Digits(images[train], labels[train]), batch_size=16, sampler=sampler, num_workers=args.workers)

    with dist_repro.shared("setup"):
        net = nn.Sequential(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 10))
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    model = DistributedDataParallel(net) if job.world_size > 1 else net
    optimizer = torch.optim.AdamW(net.parameters(), lr=3e-3)
    state = {"model": model, "ema": ema, "optimizer": optimizer, "loader": loader}
    run = dist_repro.Run(args.path, state, save_every=25)
    run.resume()

    for _ in run.epochs(args.epochs):
        for batch in run.steps(loader):
            x, targets = mixup(*batch)
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), targets)
            loss.backward()
            optimizer.step()
            ema.update_parameters(net)
            run.log(loss=loss)

    guesses = ema.eval()(torch.from_numpy(images[1400:, None])).argmax(1).numpy()
    weights = b"".join(tensor.numpy().tobytes() for tensor in ema.state_dict().values())
    return (guesses == labels[1400:]).mean(), hashlib.sha256(weights).hexdigest()


if __name__ == "__main__":
    accuracy, digest = main()
    if dist_repro.current().rank == 0:
        print(f"held-out accuracy: {accuracy:.4f}\nweights sha256: {digest}")
    if dist.is_initialized():
        dist.destroy_process_group()
