"""A loop on the card that is resumed from each of its checkpoints in turn."""

import torch
from torch import nn

import dist_repro
from tests.harness.device import DEVICE
from tests.run.with_torch.test_replaced_data import go_back
from tests.torch.training import bits

STEPS = 7


class Loop:
    """A subclass sets its objects up in `prepare`, and trains them in `step`."""

    def __init__(self):
        dist_repro.init(1)
        self.net = nn.Sequential(nn.Linear(64, 200), nn.Dropout(0.2), nn.Linear(200, 8)).to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), 0.01, capturable=DEVICE == "cuda")
        self.x = torch.randn(32, 64, device=DEVICE)
        self.state = {"net": self.net, "optimizer": self.optimizer}
        self.prepare()

    def prepare(self):
        pass

    def backward(self):
        self.net(self.x).square().mean().backward()

    def update(self):
        self.optimizer.zero_grad(set_to_none=False)
        self.backward()
        self.optimizer.step()

    def train(self, path, trace):
        with dist_repro.Run(path, self.state, save_every=1, keep=STEPS, trace=trace) as run:
            run.resume()
            for number in run.steps(STEPS):
                self.step(number)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return bits(self.state)


def inexact_steps(loop, path, *, trace=False):
    """The checkpoints whose resumes end on other bits. Without the trace, no repeated step can stop one."""
    straight, found = loop().train(path, trace), []
    for step in (5, 4, 1):
        go_back(path, step)
        found += [step] * (loop().train(path, trace) != straight)
    return found
