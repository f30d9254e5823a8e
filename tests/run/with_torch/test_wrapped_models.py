"""Attributes on a wrapper and inside it. Each loop is resumed without a step to repeat."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from tests.run.with_torch.test_replaced_data import go_back
from tests.torch.training import bits


class Holder:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "a subclass of DDP": type("Own", (DistributedDataParallel,), {}),
    "compiled DDP": lambda net: torch.compile(DistributedDataParallel(net), backend="eager"),
    "DataParallel": nn.DataParallel,
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "traced by fx": torch.fx.symbolic_trace,
}
PLACES = {"entry": lambda model: model, "child": nn.Sequential, "held": Holder}


def train(path, wrapper, place):
    dist_repro.init(1)
    with dist_repro.shared("setup"):
        net = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5))
    net.requires_grad_("DDP" in wrapper)
    model, seen = WRAPPERS[wrapper](net), []
    net = model if wrapper == "traced by fx" else net
    model.outer, net.inner = 0, 0
    state = {"model": PLACES[place](model), "seen": seen}
    with dist_repro.Run(path, state, save_every=1, keep=9, trace=False, per_rank=["seen"]) as run:
        run.resume()
        for step in run.steps(6):
            model.outer, net.inner = model.outer + 1, net.inner + 2
            if step == 1:
                model.eval()
            seen.append([model.outer, net.inner, net.training, bits(net(torch.ones(2)))])
    return seen


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_attributes_come_back_to_the_object_that_had_them(three, tmp_path, wrapper, place):
    straight = three.run(train, tmp_path, wrapper, place)
    assert straight[0][-1][:3] == [6, 12, False]
    go_back(tmp_path)
    assert three.run(train, tmp_path, wrapper, place) == straight
