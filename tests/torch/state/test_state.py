"""Each sort of torch object comes back exactly, in one process."""

import inspect
import itertools

import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.torch import DataLoader
from tests.harness import files
from tests.torch.training import bits


def check_resume(path, build, *, steps=8, save_at=5):
    """`build()` returns a state and a function that takes one step."""

    def train():
        dist_repro.init(5)
        state, update = build()
        run = Run(path, state, save_every=save_at)
        start = run.resume()
        for step in run.steps(steps):
            update(step)
        return start, bits(state)

    _, straight = train()
    assert train() == (save_at, straight)
    return straight


def regression(net, optimizer):
    x = torch.randn(6, 4, dtype=next(net.parameters()).dtype)

    def closure():
        optimizer.zero_grad()
        loss = (net(x) - 1).square().mean()
        loss.backward()
        return loss

    return optimizer.step(closure)


def subclasses(module, base):
    return {
        name: cls
        for name, cls in vars(module).items()
        if inspect.isclass(cls) and issubclass(cls, base) and cls is not base and name[0] != "_"
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", subclasses(optim, optim.Optimizer))
def test_every_stock_optimizer(tmp_path, name, dtype):
    def build():
        sparse = name == "SparseAdam"
        net = nn.Embedding(4, 4, sparse=True) if sparse else nn.Linear(4, 4, bias=False).to(dtype)
        optimizer = getattr(optim, name)(net.parameters(), lr=0.01, **({"momentum": 0.9} if name == "SGD" else {}))

        def update(step):
            if sparse:
                optimizer.zero_grad()
                net(torch.randint(4, (2,))).square().sum().backward()
                optimizer.step()
            else:
                regression(net, optimizer)

        return {"net": net, "optimizer": optimizer}, update

    check_resume(tmp_path, build)


SCHEDULERS = {
    "ChainedScheduler": lambda o: ([lr_scheduler.ExponentialLR(o, 0.9), lr_scheduler.StepLR(o, 2)],),
    "ConstantLR": lambda o: (o, 0.5, 6),
    "CosineAnnealingLR": lambda o: (o, 7),
    "CosineAnnealingWarmRestarts": lambda o: (o, 2, 2),
    "CyclicLR": lambda o: (o, 0.01, 0.1, 3),
    "ExponentialLR": lambda o: (o, 0.9),
    "LambdaLR": lambda o: (o, lambda step: 1 / (step + 1)),
    "LinearLR": lambda o: (o, 0.1, 1, 7),
    "MultiStepLR": lambda o: (o, [2, 6]),
    "MultiplicativeLR": lambda o: (o, lambda step: 0.9),
    "OneCycleLR": lambda o: (o, 0.1, 20),
    "PolynomialLR": lambda o: (o, 9),
    "ReduceLROnPlateau": lambda o: (o, "min", 0.5, 2),
    "SequentialLR": lambda o: (o, [lr_scheduler.LinearLR(o), lr_scheduler.OneCycleLR(o, 0.1, 20)], [6]),
    "StepLR": lambda o: (o, 3),
    "SWALR": lambda o: (o, 0.01),
}


@pytest.mark.parametrize("name", sorted({*SCHEDULERS, *subclasses(lr_scheduler, lr_scheduler.LRScheduler)}))
def test_every_stock_scheduler(tmp_path, name):
    def build():
        net = nn.Linear(4, 4)
        optimizer = optim.SGD(net.parameters(), 0.1, momentum=0.9)
        scheduler = getattr(swa_utils if name == "SWALR" else lr_scheduler, name)(*SCHEDULERS[name](optimizer))

        def update(step):
            regression(net, optimizer)
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))

        return {"net": net, "optimizer": optimizer, "scheduler": scheduler}, update

    check_resume(tmp_path, build)


def scaled_training(device):
    net = nn.Linear(4, 4).to(device)
    optimizer = optim.Adam(net.parameters())
    modern = hasattr(torch.amp, "GradScaler")  # before it, a scaler is off without CUDA
    scaler = torch.amp.GradScaler(device, growth_interval=3) if modern else torch.cuda.amp.GradScaler(growth_interval=3)

    def update(step):
        optimizer.zero_grad()
        overflow = 1e38 if step in (1, 2) and scaler.is_enabled() else 1
        scaler.scale(net(torch.randn(2, 4, device=device)).sum() * overflow).backward()
        scaler.step(optimizer)
        scaler.update()

    return {"net": net, "optimizer": optimizer, "scaler": scaler}, update


def test_a_grad_scaler_after_overflows(tmp_path):
    final = check_resume(tmp_path, lambda: scaled_training("cpu"))
    assert final["scaler"].get("scale") == ("32768.0" if hasattr(torch.amp, "GradScaler") else None)


class Ema:
    def __init__(self, net):
        self.count, self.shadow = 0, [p.detach().clone().half() for p in net.parameters()]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_an_ema_tied_weights_and_a_loose_parameter(tmp_path):
    def build():
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        net[1].weight = net[0].weight
        loose = nn.Parameter(torch.ones(4))
        optimizer = optim.Adam([*net.parameters(), loose])
        ema, averaged = Ema(net), swa_utils.AveragedModel(net)

        def update(step):
            assert net[1].weight is net[0].weight
            optimizer.zero_grad()
            net(torch.randn(4) * loose).sum().backward()
            optimizer.step()
            averaged.update_parameters(net)
            ema.count += 1
            ema.shadow = [s + (p.detach().half() - s) / ema.count for s, p in zip(ema.shadow, net.parameters())]

        return {"net": net, "optimizer": optimizer, "ema": ema, "averaged": averaged, "loose": loose}, update

    assert check_resume(tmp_path, build)["ema"]["count"] == "8"


def test_zeroed_gradients_of_an_unused_parameter_still_count(tmp_path):
    def build():
        nets = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
        optimizer = optim.Adam(nets.parameters())

        def update(step):
            optimizer.zero_grad(set_to_none=False)
            nets[step % 2](torch.randn(4)).backward()
            optimizer.step()

        return {"nets": nets, "optimizer": optimizer}, update

    check_resume(tmp_path, build)


@pytest.mark.only_in("torch")
@pytest.mark.slow
def test_torch_compile_with_varying_shapes(tmp_path):
    graphs = []

    def backend(graph, inputs):
        from torch._inductor.compile_fx import compile_fx

        graphs.append(any(isinstance(value, torch.SymInt) for value in inputs))
        return compile_fx(graph, inputs)

    def build():
        torch._dynamo.reset()
        net = nn.Sequential(nn.LayerNorm(4), nn.Dropout(0.2))
        model, optimizer = torch.compile(net, backend=backend), optim.SGD(net.parameters(), 0.1)

        def update(step):
            optimizer.zero_grad()
            model(torch.randn(37 if step % 3 else 300, 4)).square().mean().backward()
            optimizer.step()

        return {"model": model, "optimizer": optimizer}, update

    check_resume(tmp_path, build)
    assert graphs == [False] * 4  # one static graph for each shape, whichever came first
    assert set(dist_repro.load(tmp_path)["model"]) == {"0.weight", "0.bias"}


def test_tensors_keep_their_dtype_and_layout(tmp_path):
    dist_repro.init(1)
    values = {str(t): torch.rand(2, 3).to(t) for t in (torch.bfloat16, torch.bool, torch.complex128, torch.int8)}
    values.update(
        channels_last=torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        transposed=torch.rand(3, 4).T,
        scalar=torch.tensor(1.5),
        others=[torch.float16, torch.device("cpu"), torch.Size([2])],
    )
    odd = {"empty": torch.zeros(0, 3), "strided": torch.arange(9)[::4], "one": torch.arange(9)[::9]}
    Run(tmp_path, {"values": values, "odd": odd}).save()
    loaded = dist_repro.load(tmp_path)
    assert bits(loaded["values"]) == bits(values)
    assert all(loaded["values"][name].stride() == values[name].stride() for name in ("channels_last", "transposed"))
    assert all(torch.equal(loaded["odd"][name], odd[name]) for name in odd)
    stored = safetensors.torch.load_file(files.file_of(tmp_path, 0, "tensors")).values()
    assert bits(values["torch.bfloat16"]) in map(bits, stored)


def test_a_loose_parameter_whose_data_is_reassigned(tmp_path):
    def build():
        scale = nn.Parameter(torch.ones(1))

        def update(step):
            scale.data = (scale.data + torch.rand(1)).clamp(0, 100)

        return {"scale": scale}, update

    check_resume(tmp_path, build)


def thawing(when):
    def build():
        net = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
        optimizer = optim.Adam(net.parameters())

        def update(step):
            when(step, net[0])
            optimizer.zero_grad()
            net(torch.randn(3, 4)).square().mean().backward()
            optimizer.step()

        return {"net": net, "optimizer": optimizer}, update

    return build


@pytest.mark.parametrize(
    "when",
    [
        lambda step, layer: layer.requires_grad_(step >= 2),
        lambda step, layer: step == 15 and layer.requires_grad_(),
        lambda step, layer: step == 2 and layer.requires_grad_(),
        lambda step, layer: layer.requires_grad_(step % 5 == 4),
    ],
    ids=["from a step on", "once, after the save", "once, before it", "in turns"],
)
def test_thawing_is_exact_and_quiet(tmp_path, when):
    check_resume(tmp_path, thawing(when), steps=29, save_at=15)


def test_cycling_a_loader_stops_the_resume_and_the_remedy_is_exact(tmp_path):
    def reading(endless):
        def build():
            loader, seen = DataLoader(range(8), batch_size=2, shuffle=True), []
            batches = endless(loader)
            return {"loader": loader, "seen": seen}, lambda step: seen.append(next(batches).tolist())

        return build

    def remedy(loader):
        for _ in itertools.cycle("ab"):  # a cycle over something else is no concern
            yield from loader

    check_resume(tmp_path / "remedy", reading(remedy), steps=11, save_at=6)
    with pytest.raises(ReproError, match="The resume at step 6 is not exact"):
        check_resume(tmp_path / "cycle", reading(lambda loader: itertools.cycle(loader)), steps=11, save_at=6)


def sgd():
    return optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)


def test_tensors_in_a_dict_resume_whether_they_are_updated_or_replaced(tmp_path):
    def build():
        net = nn.Linear(4, 2)
        optimizer, ema = optim.Adam(net.parameters()), torch.zeros(2)
        # At first "best" is a view of the weights, which writing the saved best into it would spoil.
        extra = {"ema": ema, "best": net.state_dict(), "constant": torch.ones(1).expand(3)}

        def update(step):
            optimizer.zero_grad()
            (net(torch.randn(3, 4)) - ema).square().mean().backward()
            optimizer.step()
            ema.lerp_(net.bias.detach(), 0.5)
            if step == 2:
                extra["best"] = {name: value.clone() for name, value in net.state_dict().items()}

        return {"net": net, "optimizer": optimizer, "extra": extra}, update

    check_resume(tmp_path, build)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: {"x": {"p": nn.Parameter(torch.ones(1))}}, r"state\['x'\]\['p'\]"),
        (lambda: {"x": {"sparse": torch.ones(2, 2).to_sparse_csr()}}, "dense"),
        (lambda: {"x": {"net": nn.Linear(1, 1)}}, "a name of its own"),
        (lambda: {"x": nn.Linear(1, 1).state_dict()}, r"state\['x'\] is what model.state_dict.* Pass the model itself"),
        (lambda: {"x": sgd().state_dict()}, "Pass the optimizer itself"),
        (lambda: {"x": lr_scheduler.StepLR(sgd(), 1).state_dict()}, "Pass the scheduler itself"),
        (lambda: {"x": lr_scheduler.ReduceLROnPlateau(sgd()).state_dict()}, "Pass the scheduler itself"),
        (lambda: {"x": DataLoader(range(3)).state_dict()}, "Pass the loader itself"),
        (lambda: {"x": nn.LazyLinear(1)}, "Pass one batch through it"),
        (lambda: {"a": DataLoader(range(3), shuffle=True), "b": DataLoader(range(3), shuffle=True)}, "own name="),
    ],
)
def test_what_cannot_be_resumed_is_refused_at_the_start(tmp_path, state, message):
    dist_repro.init(1)
    with pytest.raises(ReproError, match=message):
        Run(tmp_path, state())


@pytest.mark.parametrize("stop", [3, 5])
def test_gradients_that_are_written_without_torch_counting_it(tmp_path, stop):
    """A CUDA graph does that, and so does `.data`."""

    def train(path, total):
        dist_repro.init(1)
        net = nn.Linear(2, 2, bias=False)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with dist_repro.Run(path, {"net": net, "optimizer": optimizer}, trace=False) as run:
            run.resume()
            for step in run.steps(total):
                if net.weight.grad is None:
                    net.weight.grad = torch.zeros(2, 2)
                net.weight.grad.data.add_(torch.randn(2, 2))
                if step % 2:
                    optimizer.step()
                    net.weight.grad.data.zero_()
        return bits(net)

    train(tmp_path / "resumed", stop)
    assert train(tmp_path / "resumed", 8) == train(tmp_path / "straight", 8)
