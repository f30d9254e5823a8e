"""A recomputed block draws what its forward pass drew."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as composable
from torch.utils.checkpoint import checkpoint

import dist_repro
from dist_repro.rng import replay
from tests.torch.training import bits


def in_shared_block():
    with dist_repro.shared("depth"):
        return torch.rand(()).item()


DRAWS = {
    "random": lambda block: random.random(),
    "numpy": lambda block: np.random.randn(),
    "torch": lambda block: torch.rand(()).item(),
    "shared": lambda block: in_shared_block(),
    "a held Generator": lambda block: block.numpy.random(),
    "a held torch.Generator": lambda block: torch.rand((), generator=block.torch).item(),
    "a generator in state": lambda block: block.of_state().random(),
}


class Block(nn.Module):
    def __init__(self, draw, of_state):
        super().__init__()
        self.layer, self.draw, self.of_state = nn.Linear(4, 4), draw, lambda: of_state
        self.numpy, self.torch = np.random.default_rng(1), torch.Generator().manual_seed(1)

    def forward(self, x):
        return (self.layer(x) * torch.tensor(self.draw(self))).tanh()


def train(draw, way):
    dist_repro.init(1)
    generator = random.Random(1)
    blocks = nn.ModuleList(Block(draw, generator) for _ in range(2))
    if way == "composable":
        for block in blocks:
            composable(block)
    optimizer = torch.optim.SGD(blocks.parameters(), 0.1)
    run = dist_repro.Run(None, {"blocks": blocks, "optimizer": optimizer, "generator": generator})
    for _ in run.steps(2):
        x = torch.ones(4, requires_grad=True)
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=way == "reentrant") if "reentrant" in way else block(x)
        x.sum().backward()
        optimizer.step()
    return bits(blocks), draw(blocks[0])


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "composable"])
@pytest.mark.parametrize("name", DRAWS)
def test_the_weights_and_the_later_draws_are_those_without_it(monkeypatch, name, way):
    plain = train(DRAWS[name], "plain")
    assert train(DRAWS[name], way) == plain
    monkeypatch.setattr(replay, "from_here", lambda function, without: function)
    assert (train(DRAWS[name], way) == plain) == (name == "torch")


@pytest.mark.only_in("torch", "newest-torch")
@pytest.mark.slow
def test_a_compiled_model_keeps_its_dropout_masks_under_a_memory_budget(monkeypatch):
    from torch._functorch import config, partitioners

    def gradients_match():
        def drop(x, weight):
            return nn.functional.dropout(nn.functional.dropout(x * weight) * weight)

        torch._dynamo.reset()
        weight = torch.ones(1000, requires_grad=True)
        with config.patch(activation_memory_budget=0.1):
            output = torch.compile(drop, backend="aot_eager")(torch.ones(1000), weight)
            output.sum().backward()
        return torch.equal(weight.grad, 2 * output)

    dist_repro.init(1)
    assert gradients_match()
    monkeypatch.setattr(partitioners, "choose_saved_values_set", partitioners.choose_saved_values_set.__wrapped__)
    assert not gradients_match()
