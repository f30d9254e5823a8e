"""The models that the training benchmarks share."""

import torch
from torch import nn


def transformer():
    """3.2 million parameters."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def cnn():
    """1.2 million parameters, with BatchNorm and dropout."""
    layers = []
    for before, width in [(3, 64), (64, 128), (128, 256)]:
        for channels, stride in [(before, 2), (width, 1)]:
            layers += [nn.Conv2d(channels, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(256 * 4 * 4, 10))


class Recurrent(nn.LSTM):
    """1.1 million parameters."""

    def __init__(self):
        super().__init__(256, 256, num_layers=2, dropout=0.1, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


#: Each model, and the shape of a batch for it.
MODELS = {"transformer": (transformer, (8, 64, 256)), "CNN": (cnn, (32, 3, 32, 32)), "LSTM": (Recurrent, (8, 64, 256))}


def batch(device, name="transformer"):
    """A card gets 16 times as much, or it would only wait for Python."""
    size, *shape = MODELS[name][1]
    return torch.randn(size if device == "cpu" else 16 * size, *shape, device=device)


def trainer(name, device, wrap=lambda model: model):
    """A model, and a function that updates it once."""
    model, x = wrap(MODELS[name][0]().to(device)), batch(device, name)
    optimizer = torch.optim.AdamW(model.parameters())

    def update():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return model, update


def choose_kernels(contender):
    """Deterministic algorithms for us, and torch's defaults for the other side."""
    torch.use_deterministic_algorithms(contender == "ours")
    torch.backends.cudnn.deterministic = contender == "ours"
