"""Training may change a model's structure, and the objects of libraries that it holds."""

import collections
import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.utils import data

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from dist_repro.torch import DataLoader
from tests.harness import files
from tests.torch.training import bits

Transition = collections.namedtuple("Transition", "x y")


class Killed(Exception):
    pass


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def train(path, stop, *, build=network, top=None, inside=None, dataset=None, groups=lambda net: net.parameters()):
    """Four epochs of three steps, with a save after each step. No step is left to repeat."""
    dist_repro.init(1)
    net = build()
    optimizer = optim.Adam(groups(net), 0.1)
    loader = DataLoader(dataset() if dataset else torch.arange(24.0).view(6, 4).sin(), batch_size=2, shuffle=True)
    run = Run(path, {"net": net, "optimizer": optimizer, "loader": loader}, save_every=1, trace=False)
    run.resume()
    for epoch in run.epochs(4):
        if top:
            top(net, optimizer, epoch)
        for x in run.steps(loader):
            if run.steps_done == stop:
                raise Killed
            optimizer.zero_grad()
            (net(inside(net, x) if inside else x) - 1).square().mean().backward()
            optimizer.step()
    run.close()
    return bits(net)


def is_exact(path, stops=(4, 7), **habits):
    """The first stop is in epoch 1, and the second in epoch 2."""
    for stop in stops:
        with pytest.raises(Killed):
            train(path / "resumed", stop, **habits)
    return train(path / "resumed", None, **habits) == train(path / "straight", None, **habits)


def holding(make):
    def build():
        net = network()
        net.held = make(net)
        return net

    return build


def in_epoch_1(action):
    return lambda net, optimizer, epoch: epoch == 1 and action(net, optimizer)


def remember(net, x):
    net.held.extend(Transition(row, torch.full((16,), 1.0 * len(net.held))) for row in x.repeat(10, 1))
    return torch.stack([one.x * one.y[0] for one in random.sample(list(net.held), 2)])


def noise(net, x):
    net.held = net.held or torch.Generator().manual_seed(3)
    return x + torch.randn(x.shape, generator=net.held)


def teach(net, x):
    net.held = net.held or [copy.deepcopy(net[0]).requires_grad_(False)]
    net.held[0].weight.data.lerp_(net[0].weight.data, 0.1)
    return net.held[0](x)


def closure(net):
    generator, count = np.random.default_rng(1), 0

    def draw():
        nonlocal count
        count += 1
        return generator.random() * count

    return draw


def quantized():
    net = nn.Sequential(torch.ao.quantization.QuantStub(), *network())
    net.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
    return torch.ao.quantization.prepare_qat(net)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.temperature = nn.Linear(4, 1), 1.0

    def forward(self, x):
        return self.linear(x) * self.temperature


def cool(net, x):
    net.temperature *= 0.9
    return x


def gather(net, x):
    net.register_buffer("seen", torch.cat([getattr(net, "seen", x), x]))
    return x + net.seen.mean()


def in_turn(net, x):
    if (value := next(net.held, None)) is None:
        net.held, value = iter([random.random() for _ in range(4)]), 1
    return x * value


def mask(net, x):
    net.held[0] += 1
    net.held[1] = np.ma.masked if net.held[0] > 2 else 5
    return x * float(net.held.sum())


def centring(net):
    kept = {"mean": 0}

    def centre(layer, x, y):
        kept["mean"] = 0.5 * kept["mean"] + y.detach().mean()
        return y - kept["mean"]

    net[0].register_forward_hook(centre)


def remember_weights(net, x):
    net[0].bias.sum_so_far = getattr(net[0].bias, "sum_so_far", 0) + net[0].bias.detach()
    return x + net[0].bias.sum_so_far


def unfreeze(net, optimizer):
    optimizer.add_param_group({"params": net[0].parameters(), "lr": 0.05})


def clamp(layer, x, y):
    return y.clamp(-0.3, 0.3)


HABITS = {
    "named tuples": {"build": holding(lambda net: collections.deque(maxlen=99)), "inside": remember},
    "a generator made on first use": {"build": holding(lambda net: None), "inside": noise},
    "a teacher made on first use": {"build": holding(lambda net: None), "inside": teach},
    "a closure": {"build": holding(closure), "inside": lambda net, x: x * net.held()},
    "a generator's method": {
        "build": holding(lambda net: random.Random(1).random),
        "inside": lambda n, x: x * n.held(),
    },
    "a Sobol engine": {
        "build": holding(lambda net: torch.quasirandom.SobolEngine(1)),
        "inside": lambda net, x: x * net.held.draw(2),
    },
    "a NumPy scalar": {"build": Tempered, "top": lambda net, *_: setattr(net, "temperature", np.exp(-net.temperature))},
    "a scripted module": {"build": lambda: torch.jit.script(Tempered()), "inside": cool},
    "observers that resize": {"build": quantized},
    "a deleted attribute": {
        "build": holding(lambda net: 0.5),
        "top": in_epoch_1(lambda net, _: delattr(net, "held")),
        "inside": lambda net, x: x * getattr(net, "held", 1),
    },
    "a buffer that is added and grows": {"inside": gather},
    "an iterator that is made anew": {"build": holding(lambda net: iter([])), "inside": in_turn},
    "a masked array": {"build": holding(lambda net: np.ma.array([1.0, 2.0])), "inside": mask},
    "a dict in a hook's closure": {"build": holding(centring)},
    "an attribute of a parameter": {"inside": remember_weights},
    "an added group": {"groups": lambda net: net[2].parameters(), "top": in_epoch_1(unfreeze)},
    "a removed hook": {
        "build": holding(lambda net: net[1].register_forward_hook(clamp)),
        "top": in_epoch_1(lambda net, _: net.held.remove()),
    },
    "a hook from then on": {
        "top": lambda net, _, n: n and not net[1]._forward_hooks and net[1].register_forward_hook(clamp)
    },
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch", "ignore::FutureWarning")
@pytest.mark.parametrize("name", HABITS)
def test_it_is_exact_in_the_epoch_that_does_it_and_later(tmp_path, name):
    assert is_exact(tmp_path, **HABITS[name])


HOOKS = {
    "a module": lambda net, optimizer: net[1].register_forward_hook(clamp),
    "a parameter": lambda net, optimizer: net[0].weight.register_hook(torch.sign),
    "an optimizer": lambda net, optimizer: optimizer.register_step_post_hook(lambda *_: net[0].bias.data.mul_(0.5)),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_that_an_earlier_epoch_has_added_stops_the_resume(tmp_path, name):
    assert is_exact(tmp_path / "same", [4], top=in_epoch_1(HOOKS[name]))
    with pytest.raises(ReproError, match=r"<hooks>, but a checkpoint holds no code.*epoch >= 3"):
        is_exact(tmp_path / "later", [7], top=in_epoch_1(HOOKS[name]))


def test_a_flag_does_not_come_back_without_the_hook_below_it(tmp_path):
    def on_first_use(net, x):
        if not net.held:
            net.held = bool(net[1].register_forward_hook(clamp))
        return x

    assert is_exact(tmp_path, build=holding(lambda net: False), inside=on_first_use)


def test_a_variable_and_an_attribute_still_share_what_training_has_made(tmp_path):
    for total in 2, 4:
        dist_repro.init(1)
        net, own = network(), None
        with Run(tmp_path, {"net": net}) as run:
            run.resume()
            for step in run.steps(total):
                if own is None:
                    own = net.history = []
                own.append(step)
    assert net.history == [0, 1, 2, 3] and own is net.history


def test_variables_with_copies_of_a_model_parameters_for_keys_and_a_sparse_tensor(tmp_path):
    def launch(path, total):
        dist_repro.init(1)
        net, copies, masks = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), [], {}
        sparse, scale = torch.eye(2).to_sparse(), torch.abs
        with Run(path, {"net": net}) as run:
            run.resume()
            for step in run.steps(total):
                for parameter, mask in masks.items():
                    parameter.data += scale(mask * copies[0](torch.sparse.mm(sparse.mul_(0.9), torch.ones(2, 2))).sum())
                masks = {parameter: parameter > 0 for parameter in net.parameters()}
                copies.append(copy.deepcopy(net).eval())
                scale = functools.partial(torch.mul, other=step)
        return bits(net)

    launch(tmp_path / "a", 2), launch(tmp_path / "a", 3)
    assert launch(tmp_path / "a", 5) == launch(tmp_path / "b", 5)


def test_gradients_that_another_optimizers_backward_pass_adds_to_raise_no_alarm(tmp_path):
    def launch():
        dist_repro.init(1)
        net = network()
        optimizers = {"first": optim.SGD(net[0].parameters(), 0.1), "last": optim.SGD(net[2].parameters(), 0.1)}
        run = Run(tmp_path, {"net": net, **optimizers}, save_every=3)
        start = run.resume()
        for _ in run.steps(5):
            for optimizer in optimizers.values():
                optimizer.zero_grad()
                net(torch.randn(4)).sum().backward()
                optimizer.step()
        return start, bits(net)

    _, first = launch()
    assert launch() == (3, first)


class Decoded(data.Dataset):
    """It keeps what it has loaded in one of several ways. Each sample takes 80 kB."""

    def __init__(self, way):
        self.way, self.kept, self.hits = way, {}, 0
        self.rows, self.filled = np.zeros((6, 20_000), "f"), np.zeros(6, bool)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if self.way == "an array":
            if not self.filled[index]:
                self.rows[index], self.filled[index] = np.arange(20_000) % (index + 2), True
            return torch.tensor(self.rows[index, :4]) + torch.rand(4)
        self.hits += index in self.kept
        if index not in self.kept:
            self.kept[index] = torch.rand(20_000) if self.way == "draws" else torch.arange(20_000.0).add(index).sin()
        return self.kept[index][:4]


@pytest.mark.parametrize("way", ["a dict", "an array", "draws"])
def test_a_cache_stays_out_unless_it_holds_draws(tmp_path, way):
    assert is_exact(tmp_path, dataset=lambda: Decoded(way))
    size = sum(map(len, files.contents(max(tmp_path.glob("resumed/checkpoints/step-*"))).values()))
    assert (size > 400_000) == (way == "draws")


def test_a_compiled_reader_that_a_look_at_the_dataset_has_opened_stops_nothing(tmp_path):
    for total in 1, 2:
        dist_repro.init(1)
        loader = DataLoader(dataset := data.Subset(range(4), range(4)))
        with Run(tmp_path, {"loader": loader}) as run:
            run.resume()
            dataset.reader = np.ones(1).flags
            seen = [int(index) for _ in run.epochs(total) for index in run.steps(loader)]
    assert seen == [0, 1, 2, 3]


def test_looking_for_caches_leaves_no_trace(tmp_path):
    dist_repro.init(1)
    loader = DataLoader(dataset := Decoded("a dict"), batch_size=2)
    assert len(list(Run(tmp_path, {"loader": loader}).steps(loader))) == 3 and dataset.hits == 0


def test_a_worker_reads_no_tensor_on_a_device():
    dist_repro.init(1)
    dataset = data.TensorDataset(torch.arange(4))
    dataset.model = nn.Linear(2, 2, device="meta")
    with pytest.MonkeyPatch.context() as patch:
        stock = dist_repro.torch.trace.tensor_fingerprints.readable
        patch.setattr("dist_repro.torch.trace.tensor_fingerprints.readable", lambda t: 1 / 0 if t.is_meta else stock(t))
        assert len(list(DataLoader(dataset, num_workers=1))) == 4


@pytest.mark.only_in("torch", "newest-torch")
def test_the_state_of_a_communication_hook(three, tmp_path):
    def launch(path, total):
        dist_repro.init(1)
        with dist_repro.shared("model"):
            net = nn.parallel.DistributedDataParallel(nn.Linear(16, 16, bias=False))
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        net.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        optimizer = optim.SGD(net.parameters(), 0.1)
        with pytest.warns(ReproWarning, match="hook of its own"):
            run = Run(path, {"net": net, "optimizer": optimizer})
        run.resume()
        for _ in run.steps(total):
            optimizer.zero_grad()
            net(torch.randn(3, 16)).square().mean().backward()
            optimizer.step()
        run.close()
        return state.iter, bits(net)

    three.run(launch, tmp_path / "a", 4)
    assert three.run(launch, tmp_path / "a", 7) == three.run(launch, tmp_path / "b", 7)
