"""Scripted and traced models, whose graphs torch would optimize after their first calls."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import dist_repro
from tests.torch.training import bits

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def new_model(how):
    """Of a class of its own, so that torch has profiled none of its graphs, as in a new process."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.gain = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(8))

        def forward(self, x):
            return torch.tanh(x @ self.weight * self.gain + 1) * torch.sigmoid(x)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return (
            torch.jit.script(Net()) if how == "script" else torch.jit.trace(Net(), torch.ones(16, 8), check_trace=False)
        )


@pytest.mark.parametrize("how", ["script", "trace"])
def test_it_resumes_exactly(tmp_path, how):
    def train(name, total, deterministic=True):
        dist_repro.init(1, deterministic=deterministic)
        model = new_model(how)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with dist_repro.Run(tmp_path / name, {"model": model, "optimizer": optimizer}, trace=False) as run:
            run.resume()
            for _ in run.steps(total):
                optimizer.zero_grad()
                model(torch.randn(16, 8)).square().sum().backward()
                optimizer.step()
        return bits(model)

    assert [train("a", total) for total in (4, 8)][1] == train("b", 8)
    assert [train("c", total, False) for total in (4, 8)][1] != train("d", 8, False)


def test_every_call_rounds_alike_on_another_thread_too():
    def variants():
        model, x = new_model("script"), torch.randn(16, 8)
        gradients = (torch.autograd.grad(model(x).square().sum(), model.weight) for _ in range(5))
        return len({repr(bits(one)) for one in gradients})

    with ThreadPoolExecutor(1) as thread:
        dist_repro.init(1)
        assert thread.submit(variants).result() == 1
        dist_repro.set_deterministic(False)
        assert thread.submit(variants).result() == 2
