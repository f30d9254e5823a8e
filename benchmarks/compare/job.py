"""The job that all contenders train: the digits example's CNN and augmentation, with a global batch of 96."""

import os

import torch
from sklearn.datasets import load_digits
from torch import nn

from examples.digits import Augmented, build_model

SEED, EPOCHS, GLOBAL_BATCH, STEPS_PER_EPOCH = 1234, 3, 96, 18
LEARNING_RATE = 5e-3


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


def batch_size():
    return GLOBAL_BATCH // world_size()


class Digits(Augmented):
    def __init__(self):
        digits, size = load_digits(), GLOBAL_BATCH * STEPS_PER_EPOCH
        images, labels = torch.tensor(digits.images[:size, None] / 16).float(), torch.tensor(digits.target[:size])
        super().__init__(torch.utils.data.TensorDataset(images, labels))

    def __getitem__(self, index):
        return dict(zip(("x", "labels"), super().__getitem__(index)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = build_model()

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)


def update(model, optimizer, batch):
    optimizer.zero_grad()
    model(**batch)["loss"].backward()
    optimizer.step()
