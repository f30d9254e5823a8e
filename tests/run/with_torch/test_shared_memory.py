"""Arrays that training makes share memory, and results that a cache keeps. Each is resumed without a step to repeat."""

import functools
import logging
import random
import shutil
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import dist_repro
from tests.harness.cli import diff
from tests.run.with_torch.test_replaced_data import go_back, in_a_variable, in_an_attribute, launch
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


def check_resumes(path, train):
    straight = train()
    assert straight[4] != straight[5]
    for step in (4, 3):
        go_back(path, step)
        assert train() == straight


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
    check_resumes(tmp_path, lambda: train(tmp_path, VIEWS[name], place))


@pytest.mark.parametrize("place", ["variable", "attribute"])
@pytest.mark.parametrize("cut", [lambda moment: moment, lambda moment: moment[1]], ids=["whole", "row"])
def test_an_optimizers_moment_and_group_are_still_its_own(tmp_path, cut, place):
    def train():
        dist_repro.init(1)
        net, seen = nn.Sequential(nn.Linear(3, 3)), []
        optimizer, net.memory = torch.optim.Adam(net.parameters()), 0
        box = net if place == "attribute" else types.SimpleNamespace()
        state = {"net": net, "optimizer": optimizer, "seen": seen}
        with dist_repro.Run(tmp_path, state, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for step in run.steps(6):
                update(net, optimizer)
                if step == 0:
                    box.moment = cut(optimizer.state[net[0].bias]["exp_avg"])
                    box.group = optimizer.param_groups[0]
                box.group["lr"] *= 2
                seen.append([box.moment.tolist(), optimizer.param_groups[0]["lr"]])
        return seen

    check_resumes(tmp_path, train)


def views_of(flat, net):
    weights = list(net.parameters())
    return [(one, part.view_as(one)) for one, part in zip(weights, flat.split([one.numel() for one in weights]))]


def flat_weights(net, optimizer):
    flat = nn.utils.parameters_to_vector(net.parameters()).detach()
    nn.utils.vector_to_parameters(flat, net.parameters())
    return [flat]


def flat_weights_in_numpy(net, optimizer):
    flat = nn.utils.parameters_to_vector(net.parameters()).detach().numpy().copy()
    nn.utils.vector_to_parameters(torch.from_numpy(flat), net.parameters())
    return [flat]


def flat_gradients(net, optimizer):
    for weight, part in views_of(flat := torch.zeros(12), net):
        weight.grad = part
    return [flat]


def flat_moments(net, optimizer):
    for weight, part in views_of(flat := torch.zeros(12), net):
        optimizer.state[weight]["momentum_buffer"] = part
    return [flat]


def gradients(net, optimizer):
    return [net.weight.grad[1], net.bias.grad]


@pytest.mark.parametrize("place", ["variable", "model", "optimizer"])
@pytest.mark.parametrize("make", [flat_weights, flat_weights_in_numpy, flat_gradients, flat_moments, gradients])
def test_a_write_to_a_buffer_that_training_has_made_still_reaches_the_model(tmp_path, make, place):
    def train():
        dist_repro.init(1)
        net, seen = nn.Linear(3, 3), []
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)
        box = {"model": net, "optimizer": optimizer}.get(place, types.SimpleNamespace())
        box.held, state = [], {"net": net, "optimizer": optimizer, "seen": seen}
        with dist_repro.Run(tmp_path, state, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for epoch in run.epochs(3):
                net.bias.data.mul_(0.9)  # a resume repeats this, and must undo it
                for _ in run.steps(range(2)):
                    optimizer.zero_grad(set_to_none=False)
                    net(torch.randn(4, 3)).sin().sum().backward()
                    for array in box.held:
                        array *= 0.5
                    optimizer.step()
                    if epoch == 0 and not box.held:
                        box.held = make(net, optimizer)
                    seen.append([one.tolist() for one in net.parameters()])
        return seen

    check_resumes(tmp_path, train)


def test_a_gradient_that_the_model_has_dropped_keeps_its_values(tmp_path):
    def train():
        dist_repro.init(1)
        net, seen = nn.Sequential(nn.Linear(3, 3)), []
        optimizer, net.memory = torch.optim.SGD(net.parameters(), 0.1), 0
        last = net.last = torch.zeros(3)
        state = {"net": net, "optimizer": optimizer, "seen": seen}
        with dist_repro.Run(tmp_path, state, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for _ in run.steps(6):
                update(net, optimizer)
                seen.append([last.tolist(), net.last.tolist()])
                last, net.last = net[0].bias.grad, net[0].weight.grad[0]
        return seen

    check_resumes(tmp_path, train)
    go_back(tmp_path, 1)
    assert train()[1][0] != [0, 0, 0]


@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_a_view_of_a_variable_that_has_not_changed_yet(tmp_path, zeros):
    def train():
        dist_repro.init(1)
        table, box, rows, seen = zeros((3, 2)), types.SimpleNamespace(table=zeros((3, 2))), [], []
        with dist_repro.Run(tmp_path, {"seen": seen}, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for step in run.steps(6):
                if step == 1:
                    rows = [table[1], box.table[:, 1]]
                for row in rows if step > 4 else ():
                    row += 1
                seen.append([table.tolist(), box.table.tolist()])
        return seen

    check_resumes(tmp_path, train)


def test_the_search_for_views_wakes_no_proxy(tmp_path):
    def make():
        return types.SimpleNamespace(log=logging.LoggerAdapter(mock.Mock(spec=dict), weakref.proxy(set())), count=0)

    case = make, lambda box, step: types.SimpleNamespace(log=box.log, count=step), lambda box: box.count
    assert launch(in_a_variable, tmp_path, *case) == [0, 0, 1, 2, 3, 4]


def test_a_resumed_run_saves_the_same_views(tmp_path):
    train(tmp_path / "a", VIEWS["a weight's row"], "variable")
    go_back(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    train(tmp_path / "b", VIEWS["a weight's row"], "variable")
    last = (tmp_path / name / "checkpoints" / "step-000000000006" for name in "ab")
    assert diff(*last)["verdict"] == "identical"


CACHED = {
    "one tensor": (lambda width: torch.randn(width), lambda f: torch.cat([f(2), f(3)])),
    "keywords": (lambda rows, width: torch.randn(rows, width), lambda f: f(1, width=2) + f(width=2, rows=1)),
    "a tuple": (lambda: ("batch", torch.randn(2), torch.randint(9, [2])), lambda f: f()[1] + f()[2]),
    "a dict": (lambda: {"x": torch.randn(2), "noise": random.Random(1)}, lambda f: f()["x"] + f()["noise"].random()),
}


@pytest.mark.parametrize("train", [in_a_variable, in_an_attribute])
@pytest.mark.parametrize("name", CACHED)
def test_a_cached_draw_comes_back(tmp_path, name, train):
    compute, use = CACHED[name]
    case = lambda: functools.cache(compute), lambda f, _: f, use
    straight = launch(train, tmp_path, *case)
    go_back(tmp_path)
    assert launch(train, tmp_path, *case) == straight


def test_diff_compares_only_the_calls_that_both_caches_have_kept(tmp_path):
    def last_save(name, calls, offset=0):
        case = lambda: functools.cache(lambda n: torch.ones(2) * n + offset), lambda f, _: f
        launch(in_a_variable, tmp_path / name, *case, lambda f: len(list(map(f, calls))))
        return tmp_path / name / "checkpoints" / "step-000000000004"

    first = last_save("a", [1, 2])
    assert diff(first, last_save("b", [3, 2]))["verdict"] == "identical"
    assert diff(first, last_save("c", [3, 2], offset=1))["verdict"] == "different"


@pytest.mark.parametrize("train", [in_a_variable, in_an_attribute])
def test_a_cached_float_must_come_out_the_same(tmp_path, train):
    def resumed(name, compute):
        case = lambda: functools.lru_cache(4)(compute), lambda f, _: f, lambda f: f(2) % 1 < 2
        straight = launch(train, tmp_path / name, *case)
        go_back(tmp_path / name)
        return launch(train, tmp_path / name, *case) == straight

    assert resumed("pure", lambda base: base**0.5)
    assert resumed("clock", lambda _: time.time())
    with pytest.raises(dist_repro.ReproError, match=r"not exact.*value"):
        resumed("drawn", lambda _: random.random())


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


@pytest.mark.parametrize("is_in_state", [True, False])
@pytest.mark.parametrize("change", [orthogonalize, flatten, share, stop_sharing])
def test_weights_lie_in_memory_as_training_left_them(tmp_path, change, is_in_state):
    def train():
        dist_repro.init(1)
        net, target = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(2))
        target[1].bias.data, target[1].running_var = net[1].bias.data, net[1].running_var
        optimizer, net.memory = torch.optim.Adam(net.parameters(), 0.1), 0
        state, places = {"net": net, "target": target if is_in_state else None, "optimizer": optimizer}, []
        with dist_repro.Run(tmp_path, state, save_every=1, keep=9, trace=False) as run:
            run.resume()
            for step in run.steps(6):
                places.append([(one.stride(), one.data_ptr() % 64) for one in net.parameters()])
                update(net, optimizer)
                change(net, target, step)
        return bits([net, target, optimizer]), places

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
