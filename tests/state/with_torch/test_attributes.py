"""What training changes outside `state_dict()` comes back, and caches raise no alarm."""

import collections
import copy
import enum
import io
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.utils import data

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.state.attributes import Attributes
from dist_repro.torch import DataLoader
from tests.torch.habits import Wrapper, endless
from tests.torch.state.test_state import check_resume
from tests.torch.training import Job, bits


def fitting(prepare, scale):
    """`prepare(net)` gives a model its attributes, and `scale(net, step)` changes and reads them."""

    def build():
        net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        prepare(net)
        optimizer = optim.Adam(net.parameters())

        def update(step):
            optimizer.zero_grad()
            (net(torch.randn(3, 4)) * scale(net, step) - 1).square().mean().backward()
            optimizer.step()

        return {"net": net, "optimizer": optimizer}, update

    return build


def decay(owner, name="value"):
    setattr(owner, name, getattr(owner, name, 1.0) * 0.9)
    return getattr(owner, name)


Phase = enum.Enum("Phase", "EARLY LATE")


class Helper:
    __slots__ = ("value",)


def set_value(value):
    return lambda net: setattr(net[0], "value", value())


HELD = {
    "a float": (set_value(lambda: 1.0), lambda net, step: decay(net[0])),
    "one made in training": (lambda net: None, lambda net, step: decay(net[2])),
    "a tensor that is replaced": (set_value(lambda: torch.ones(1)), lambda net, step: decay(net[0])),
    "a tensor that is updated": (set_value(lambda: torch.ones(1)), lambda net, step: net[0].value.mul_(0.9)),
    "an array": (set_value(lambda: np.ones(1)), lambda net, step: decay(net[0]).item()),
    "a namespace": (set_value(types.SimpleNamespace), lambda net, step: decay(net[0].value)),
    "a helper with slots": (set_value(lambda: [Helper()]), lambda net, step: decay(net[0].value[0])),
    "a deque": (set_value(collections.deque), lambda net, step: net[0].value.append(step) or len(net[0].value)),
    "a generator": (set_value(lambda: np.random.default_rng(0)), lambda net, step: net[0].value.random()),
    "an enum": (
        set_value(lambda: Phase.EARLY),
        lambda net, step: (step == 1 and setattr(net[0], "value", Phase.LATE), net[0].value.value)[1],
    ),
    "a model that is no layer": (
        set_value(lambda: [nn.Linear(1, 1).requires_grad_(False)]),
        lambda net, step: net[0].value[0].bias.mul_(0.9),
    ),
    "a dropout rate": (lambda net: None, lambda net, step: decay(net[1], "p")),
    "eval mode": (lambda net: None, lambda net, step: (step == 1 and net[1].eval(), 1)[1]),
    "freezing": (lambda net: None, lambda net, step: (step == 1 and net[0].requires_grad_(False), 1)[1]),
    "a buffer that is not persistent": (
        lambda net: net.register_buffer("mean", torch.ones(1), persistent=False),
        lambda net, step: net.mean.mul_(0.9),
    ),
}


@pytest.mark.parametrize("name", HELD)
def test_a_models_attributes(tmp_path, monkeypatch, name):
    check_resume(tmp_path / "a", fitting(*HELD[name]))
    monkeypatch.setattr(Attributes, "restore", lambda self, values, **_: [])
    with pytest.raises(dist_repro.ReproError, match="Step 5 differs"):
        check_resume(tmp_path / "control", fitting(*HELD[name]))


def test_caches_timers_and_open_files_are_quiet_and_unharmed(tmp_path):
    def prepare(net):
        net.cache, net.file, net.opened, net.lock, net.table = {}, None, False, threading.Lock(), None

    def scale(net, step):
        if not net.opened:
            net.file, net.opened = io.StringIO("2"), True
        if net.table is None:
            net.table, net.rows = np.ones(9_000_000), 9_000_000
        net.cache[step], net.began = object(), time.time()
        net.output = net[0](torch.ones(4))
        return int(net.file.getvalue()) * net.table[net.rows - 1]

    check_resume(tmp_path, fitting(prepare, scale))


def test_an_attribute_that_training_left_alone_may_be_edited_between_launches(tmp_path):
    for label in "old", "new":
        dist_repro.init(1)
        net = nn.Linear(1, 1)
        net.label = label
        run = Run(tmp_path, {"net": net})
        run.resume()
        run.save()
    assert net.label == "new"


def test_an_optimizer_inside_another_and_a_parameter_that_only_it_holds(tmp_path):
    def build():
        net, scale = nn.Linear(4, 1), nn.Parameter(torch.ones(1))
        optimizer = Wrapper([*net.parameters(), scale])

        def update(step):
            (net(torch.randn(3, 4)) * scale).square().mean().backward()
            if step % 3 == 2:  # the save falls between two updates
                optimizer.step()
                optimizer.zero_grad()

        return {"net": net, "optimizer": optimizer}, update

    check_resume(tmp_path, build, steps=12, save_at=7)


@pytest.mark.parametrize("kind", [lambda ps: optim.SGD(ps, 0.1, momentum=0.9), optim.SparseAdam])
def test_sparse_gradients_and_momentum(tmp_path, kind):
    def build():
        table = nn.Embedding(9, 2, sparse=True)
        optimizer = kind(list(table.parameters()))

        def update(step):
            table(torch.randint(9, (4,))).square().sum().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()

        return {"table": table, "optimizer": optimizer}, update

    check_resume(tmp_path, build)


def test_a_gradient_that_is_added_after_the_update(tmp_path):
    def build():
        nets = nn.ModuleList([nn.Linear(2, 4), nn.Linear(4, 1)])
        maker, judge = nets
        of_maker, of_judge = (optim.Adam(net.parameters()) for net in nets)

        def update(step):
            for optimizer, sign in (of_judge, 1), (of_maker, -1):
                (sign * judge(maker(torch.randn(3, 2))).square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()

        return {"nets": nets, "of_maker": of_maker, "of_judge": of_judge}, update

    check_resume(tmp_path, build)


def test_optimizer_state_follows_the_names_of_parameters(tmp_path):
    def train(path, order, steps):
        dist_repro.init(1)
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        optimizer = optim.Adam([list(net.parameters())[index] for index in order])
        run = Run(path, {"net": net, "optimizer": optimizer}, save_every=3)
        run.resume()
        for _ in run.steps(steps):
            optimizer.zero_grad()
            net(torch.randn(4)).square().sum().backward()
            optimizer.step()
        return bits(net)

    train(tmp_path / "a", [0, 1, 2], 4)
    with pytest.raises(ReproError, match=r"other parameters, such as net\.1\.bias"):
        train(tmp_path / "a", [0, 1, 3], 6)
    assert train(tmp_path / "a", [2, 0, 1], 6) == train(tmp_path / "b", [0, 1, 2], 6)


class Curriculum(data.Dataset):
    def __init__(self, counting=False):
        self.level, self.counting, self.cache = 0, counting, {}

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.level += self.counting
        return self.cache.setdefault(index, index) + 100 * self.level


class Collator:
    shift = 0

    def __call__(self, samples):
        return [sample + self.shift for sample in samples]


@pytest.mark.parametrize("save_at", [4, 6])
@pytest.mark.parametrize("counting", [False, True])
def test_a_dataset_a_sampler_and_a_collator(tmp_path, save_at, counting):
    def build():
        sampler = data.WeightedRandomSampler(torch.ones(16), 16)
        loader = DataLoader(Curriculum(counting), batch_size=4, sampler=sampler, collate_fn=Collator())
        batches, seen = endless(loader), []

        def update(step):
            seen.append(next(batches))
            loader.dataset.level += 1
            loader.collate_fn.shift += 1000
            sampler.weights[step] *= 9

        return {"loader": loader, "seen": seen}, update

    check_resume(tmp_path, build, steps=save_at * 2 - 1, save_at=save_at)


def test_a_dataset_that_grows(tmp_path):
    def build():
        loader, seen = DataLoader(data.Subset(range(9), [0, 1]), shuffle=True), []
        batches = endless(loader)

        def update(step):
            seen.append(int(next(batches)))
            if step == 1:
                loader.dataset.indices += [2, 3, 4, 5]

        return {"loader": loader, "seen": seen}, update

    check_resume(tmp_path, build)


def test_an_inexact_resume_gets_past_any_sampler(tmp_path):
    def train(order, **options):
        dist_repro.init(1)
        sampler = type("Sampler", (), {"__iter__": lambda self: iter(order)})()
        loader = DataLoader(range(9), sampler=sampler)
        run = Run(tmp_path, {"loader": loader}, save_every=2, trace=False)
        run.resume(**options)
        return [int(index) for index in run.steps(loader)]

    train([0, 1, 2])
    with pytest.raises(ReproError, match="another order"):
        train([5, 6, 7])
    assert train([5, 6, 7], exact=False) == [7]


def test_persistent_workers_see_a_change_between_passes():
    dist_repro.init(1)
    loader = DataLoader(Curriculum(), batch_size=16, num_workers=1, persistent_workers=True)
    firsts = []
    for level in 0, 0, 1:
        loader.dataset.level = level
        firsts += [int(batch[0]) for batch in loader]
    assert firsts == [0, 0, 100]


def test_state_that_changes_in_a_worker_is_refused_unless_it_is_a_cache():
    dist_repro.init(1)
    list(DataLoader(Curriculum(), batch_size=2, num_workers=2))
    with pytest.raises(dist_repro.ReproError, match=r"Fetching changes dataset\.level"):
        list(DataLoader(Curriculum(counting=True), batch_size=2, num_workers=2))


def test_a_pinned_model_can_be_copied_and_saved(three, tmp_path):
    def case():
        job = Job(tmp_path)
        torch.save(job.model, io.BytesIO())
        return bits(copy.deepcopy(job.model)) == bits(job.model), job.train()["optimizer"]

    copied, optimizers = zip(*three.run(case))
    assert all(copied) and optimizers[0] == optimizers[2]


@pytest.mark.parametrize("by_initial_size", [True, False])
def test_join_divides_as_stock_ddp_does(three, by_initial_size):
    def case(pin):
        rank = dist_repro.init(1).rank
        model, gradients = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False)), []
        if pin:
            dist_repro.torch.pin_reduction(model)
        with model.join(divide_by_initial_world_size=by_initial_size):
            for _ in range(1 + rank):
                model.zero_grad()
                model(torch.full((1,), 6.0)).backward()
                gradients.append(model.module.weight.grad.item())
        return gradients

    assert three.run(case, True) == three.run(case, False)
