"""Arrays that training makes share memory, and results that a cache keeps. Each is resumed without a step to repeat."""

import functools
import shutil
import types

import numpy as np
import pytest
import torch
from torch import nn

import dist_repro
from tests.harness.cli import diff
from tests.run.with_torch.test_replaced_data import go_back, in_a_variable, launch
from tests.torch.training import bits


def own_base(make, cut):
    return lambda net: (cut(base := make()), base)


#: From the model, a view and perhaps a base that only the script holds.
VIEWS = {
    "a weight's row": lambda net: (net[0].weight.data[1], None),
    "a weight's column": lambda net: (net[0].weight.detach()[:, 1], None),
    "a whole weight": lambda net: (net[0].weight.data, None),
    "a weight in NumPy": lambda net: (net[0].weight.detach().numpy().T, None),
    "a buffer": lambda net: (net.state_dict()["1.running_mean"], None),
    "an attribute": lambda net: (net.memory[1:], None),
    "a new tensor": own_base(lambda: torch.zeros(3, 4), lambda base: base[1]),
    "a new array": own_base(lambda: np.zeros(12).reshape(3, 4), lambda base: base[::-1, 1]),
    "a transposed array": own_base(lambda: np.zeros((3, 4), order="F"), lambda base: base[1:]),
}


def update(net, optimizer):
    optimizer.zero_grad()
    net(torch.randn(4, 3)).sin().sum().backward()
    optimizer.step()
    net.memory += 1


def train(path, make, place):
    dist_repro.init(1)
    net, seen = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), []
    optimizer, net.memory = torch.optim.SGD(net.parameters(), 0.1), torch.zeros(3)
    box = net if place == "attribute" else types.SimpleNamespace()
    api_key = base = box.view = box.base = None  # the first has a secret's name
    state = {"net": net, "optimizer": optimizer, "seen": seen}
    with dist_repro.Run(path, state, save_every=1, keep=9, trace=False) as run:
        run.resume()
        for step in run.steps(6):
            if step == 1 and place == "variable":
                api_key, base = make(net)
            elif step == 1:
                box.view, box.base = make(net)
            update(net, optimizer)
            for held in (base, box.base):
                if held is not None:
                    held += step
            seen.append([held.tolist() for held in (api_key, box.view) if held is not None])
    return seen


@pytest.mark.parametrize("place", ["variable", "object", "attribute"])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_still_follows_its_base(tmp_path, name, place):
    straight = train(tmp_path, VIEWS[name], place)
    assert straight[4] != straight[5]
    for step in (4, 3):
        go_back(tmp_path, step)
        assert train(tmp_path, VIEWS[name], place) == straight


def test_a_resumed_run_saves_the_same_views(tmp_path):
    train(tmp_path / "a", VIEWS["a weight's row"], "variable")
    go_back(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    train(tmp_path / "b", VIEWS["a weight's row"], "variable")
    last = (tmp_path / name / "checkpoints" / "step-000000000006" for name in "ab")
    assert diff(*last)["verdict"] == "identical"


def test_a_cached_draw_comes_back(tmp_path):
    def train():
        dist_repro.init(1)
        projection, seen = functools.cache(lambda width: torch.randn(width)), []
        with dist_repro.Run(tmp_path, {"seen": seen}, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for step in run.steps(6):
                seen.append(projection(2 + step % 2).tolist())
        return seen

    straight = train()
    go_back(tmp_path)
    assert train() == straight


def orthogonalize(net, target, step):
    net[0].weight.data = torch.linalg.qr(net[0].weight.data)[0]


def flatten(net, target, step):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()).detach(), net.parameters())


def share(net, target, step):
    if step == 1:
        target[0].weight.data = net[0].weight.data
        target[1].running_mean = net[1].running_mean


def stop_sharing(net, target, step):
    target[1].bias.data = 0.9 * target[1].bias.data + 0.1
    target[1].running_var = target[1].running_var * 0.9


@pytest.mark.parametrize("change", [orthogonalize, flatten, share, stop_sharing])
def test_weights_lie_in_memory_as_training_left_them(tmp_path, change):
    def train():
        dist_repro.init(1)
        net, target = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(2))
        target[1].bias.data, target[1].running_var = net[1].bias.data, net[1].running_var
        optimizer, net.memory = torch.optim.Adam(net.parameters(), 0.1), 0
        state, places = {"net": net, "target": target, "optimizer": optimizer}, []
        with dist_repro.Run(tmp_path, state, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for step in run.steps(6):
                places.append([(one.stride(), one.data_ptr() % 64) for one in net.parameters()])
                update(net, optimizer)
                change(net, target, step)
        return bits(state), places

    straight = train()
    for step in (4, 3):
        go_back(tmp_path, step)
        assert train() == straight


def test_a_sparse_tensor_whose_indices_alone_change(tmp_path):
    def edges(step):
        return types.SimpleNamespace(matrix=torch.eye(7).roll(step, 0).to_sparse())

    case = lambda: edges(0), lambda _, step: edges(step + 1), lambda held: held.matrix.to_dense()
    straight = launch(in_a_variable, tmp_path, *case)
    go_back(tmp_path)
    assert launch(in_a_variable, tmp_path, *case) == straight
