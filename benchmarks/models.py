"""The model that the training benchmarks share."""

import torch
from torch import nn


def transformer():
    """3.2 million parameters."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def batch(device):
    return torch.randn(8, 64, 256, device=device)
