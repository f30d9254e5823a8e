"""Work that is still running on the card when a save or the trace reads its results."""

import pytest
import torch

from tests.gpu.resuming import Loop, inexact_steps

pytestmark = pytest.mark.gpu


def delay():
    """Keep the current stream busy for about 0.1 s."""
    torch.cuda._sleep(200_000_000)


class AverageOnASideStream(Loop):
    def prepare(self):
        self.side = torch.cuda.Stream()
        self.average = self.state["average"] = torch.zeros_like(self.net[0].weight)

    def step(self, number):
        torch.cuda.current_stream().wait_stream(self.side)
        self.update()
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            delay()
            self.average.lerp_(self.net[0].weight.detach(), 0.1)


class CopyToTheHost(Loop):
    def prepare(self):
        self.copy, self.state["sums"] = torch.zeros(1), []

    def step(self, number):
        torch.cuda.synchronize()
        self.state["sums"].append(self.copy.sum().item())
        self.update()
        delay()
        self.copy = self.net[0].weight.detach().to("cpu", non_blocking=True)


class StepOnASideStream(Loop):
    def prepare(self):
        self.side = torch.cuda.Stream()
        torch.cuda.synchronize()

    def step(self, number):
        with torch.cuda.stream(self.side):
            delay()
            self.update()


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("loop", [AverageOnASideStream, CopyToTheHost, StepOnASideStream])
def test_it_resumes_exactly(alone, tmp_path, loop, trace):
    assert alone.run(lambda: inexact_steps(loop, tmp_path, trace=trace)) == [[]]
