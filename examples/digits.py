"""Train a small CNN on scikit-learn's digits. Kill it at any time, start it again, and get the same bits.

torchrun --standalone --nproc-per-node 3 examples/digits.py runs/digits
"""

import argparse
import hashlib
import random

import numpy as np
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, TensorDataset, random_split

import dist_repro
from dist_repro.torch import DataLoader


class Augmented(Dataset):
    """Ordinary augmentation from three libraries' global generators. It knows nothing of dist_repro."""

    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, label = self.images[index]
        if random.random() < 0.3:
            image = image.roll(random.choice([-1, 1]), dims=-1)
        return image * np.random.uniform(0.8, 1.2) + 0.05 * torch.randn_like(image), label


def build_model():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(32 * 4 * 4, 10),
    )


def split_digits():
    digits = load_digits()
    images = TensorDataset(torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target))
    return random_split(images, [0.8, 0.2])


@torch.no_grad()
def report(net, held_out, device="cpu"):
    net.eval()
    loader = DataLoader(held_out, batch_size=256, shard=False)
    correct = sum(int((net(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in loader)
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in net.state_dict().values())
    print(f"held-out accuracy: {correct / len(held_out):.4f}")
    print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}", flush=True)


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", help="the run's directory")
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cuda", action="store_true", help="use one GPU for each rank, over NCCL")
    return parser.parse_args()


def main():
    args = parse_arguments(__doc__)
    job = dist_repro.init(args.seed)
    device = torch.device("cuda", job.local_rank) if args.cuda else torch.device("cpu")
    if args.cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if args.cuda else "gloo")

    with dist_repro.shared("setup"):
        train, held_out = split_digits()
        model = DistributedDataParallel(build_model().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    loader = DataLoader(Augmented(train), batch_size=16, shuffle=True, num_workers=args.workers)

    def say(text):
        if job.rank == 0:
            print(text, flush=True)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    run = dist_repro.Run(args.path, state, save_every=25)
    if run.resume():
        say(f"resumed at step {run.steps_done}: epoch {loader.epoch}, batch {loader.position} of {len(loader)}")

    for epoch in run.epochs(args.epochs):
        for x, y in run.steps(loader):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            if loader.position == len(loader) // 2:
                say(f"epoch {epoch}, batch {loader.position} of {len(loader)}: loss {loss.item():.4f}")
        scheduler.step()
    run.save()
    if job.rank == 0:
        report(model.module, held_out, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
