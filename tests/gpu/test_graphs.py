"""A CUDA graph writes tensors without torch counting the writes, and only at the addresses that it has captured."""

import pytest
import torch

from tests.gpu.resuming import Loop, inexact_steps
from tests.gpu.test_features import captured
from tests.harness.device import DEVICE


class Accumulating(Loop):
    def prepare(self):
        self.add = captured(self.backward)
        self.clear = captured(lambda: self.optimizer.zero_grad(set_to_none=False))

    def step(self, number):
        self.x.normal_()
        self.add()
        if number % 3 == 2:
            self.optimizer.step()
            self.clear()


class FeedingItself(Loop):
    """No line of the loop writes to `memory`."""

    def prepare(self):
        memory = self.memory = torch.zeros(64, device=DEVICE)
        self.replay = captured(lambda: (torch.add(memory, 0.1, out=memory), self.x.normal_(), self.update()))
        self.state["sums"] = []

    def step(self, number):
        self.replay()
        self.state["sums"].append(float(torch.sum(self.memory)))


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("loop", [Accumulating, FeedingItself])
def test_it_resumes_exactly(alone, tmp_path, loop, trace):
    assert alone.run(lambda: inexact_steps(loop, tmp_path, trace=trace)) == [[]]
