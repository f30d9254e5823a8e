"""When our forms serve, and what is said of an op that has none."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dist_repro
from dist_repro import ReproError, ReproWarning
from dist_repro.torch.kernels import registration
from dist_repro.torch.kernels.refusals import REFUSED
from tests.harness.device import DEVICE
from tests.harness.processes import python
from tests.torch.kernels import cases
from tests.torch.training import bits


def replaced():
    """The ops that have a CUDA kernel from Python."""
    found = set()
    for name in [*registration.FORMS, *REFUSED]:
        lines = torch._C._dispatch_dump(f"aten::{name}").splitlines()
        if any(line.startswith("CUDA:") and ".cpp:" not in line for line in lines):
            found.add(name.partition(".")[0])
    return found


def test_they_are_registered_only_in_strict_mode():
    before = replaced()
    dist_repro.init(1)
    dist_repro.init(1)
    assert replaced() >= cases.VARYING - {"put_", "grid_sampler_3d_backward"} and not before & registration.FORMS.keys()
    assert ("reflection_pad2d_backward" in replaced()) == (torch.__version__ < "2.8")
    dist_repro.set_deterministic(False)
    assert replaced() == before
    with pytest.warns(ReproWarning):
        dist_repro.set_deterministic("warn")
    assert replaced() == before


def test_registering_says_nothing_and_starts_no_device():
    code = "import torch, dist_repro; dist_repro.init(1); assert not torch.cuda.is_initialized()"
    assert "verrid" not in python(code).finish()


def unpooled():
    values, indices = F.max_pool2d(torch.randn(2, 3, 7, 7, device=DEVICE), 3, 2, return_indices=True)
    return F.max_unpool2d(values, indices, 3, 2)


def test_a_form_serves_only_a_call_that_torch_refuses(monkeypatch):
    served, form = [], registration.FORMS["max_unpool2d"]
    monkeypatch.setitem(registration.FORMS, "max_unpool2d", lambda *arguments: served.append(1) or form(*arguments))
    dist_repro.init(1)
    found = unpooled()
    dist_repro.init(1)
    torch.use_deterministic_algorithms(False)
    assert bits(unpooled()) == bits(found) and len(served) == 1
    dist_repro.set_deterministic(False)
    torch.use_deterministic_algorithms(True)  # the control
    try:
        with pytest.raises(RuntimeError, match="deterministic implementation"):
            unpooled()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.only_in("torch", "newest-torch")  # in torch 2.1, compiling takes the hooks off later tests' optimizers
def test_the_compiler_does_not_trace_a_kernel_that_runs_between_its_graphs():
    dist_repro.init(1)
    values, indices = F.max_pool2d(torch.randn(1, 1, 4, 4, device=DEVICE), 2, return_indices=True)
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    def unpool(values):
        return outside(values.sin(), indices, [4, 4])

    outside = torch.compiler.disable(lambda *arguments: torch._C._nn.max_unpool2d(*arguments), recursive=False)
    assert unpool(values).shape == (1, 1, 4, 4)
    assert len(graphs) == 1 and "sin" in graphs[0]


@pytest.mark.filterwarnings("ignore")
def test_a_form_serves_under_torchs_other_ways_to_run_a_function():
    dist_repro.init(1)
    x = torch.randn(3, 2, 4, 4, device=DEVICE)

    def peaks(x):
        return torch.ops.aten.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), [4, 4])

    expected = peaks(x)
    with torch.inference_mode():
        assert torch.equal(peaks(x), expected)
    assert torch.equal(torch.jit.trace(peaks, x)(x), expected)
    assert torch.equal(torch.func.vmap(torch.func.grad(lambda one: peaks(one).square().sum()))(x), 2 * expected)
    x.requires_grad_()
    checkpoint(peaks, x, use_reentrant=False).square().sum().backward()
    assert torch.equal(x.grad, 2 * expected)


def accepted_calls():
    """Calls that strict mode accepts, of ops that it refuses with other arguments."""
    x = torch.arange(12.0, device=DEVICE).view(1, 3, 2, 2).sin()
    flat, index = x.flatten(), torch.arange(12, device=DEVICE) % 3
    bag = nn.EmbeddingBag.from_pretrained(x.view(3, 4).clone(), freeze=False, mode="sum")
    bag(index.view(4, 3)).sum().backward()
    return [
        F.nll_loss(x, index[:4].view(1, 2, 2), reduction="none"),
        flat.scatter_reduce(0, index, flat, "amax", include_self=False),
        flat.clone().scatter_reduce_(0, index, flat, "sum"),
        flat.clone().put_(index, flat, accumulate=True) if DEVICE == "cpu" else None,
        index.bincount(minlength=5),
        bag.weight.grad,
    ]


def test_a_call_that_torch_accepts_keeps_its_bits(monkeypatch):
    """The CPU's kernels stand for a card's here, and none of ours may run."""
    names = ["nll_loss2d_forward", "scatter_reduce.two", "scatter_reduce_.two", "bincount"]
    names += ["_embedding_bag_dense_backward", "put_"]
    torch.use_deterministic_algorithms(True)
    try:
        expected = bits(accepted_calls())
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(registration, "_REFUSED_ON_A_CPU_TOO", names)
    monkeypatch.setitem(registration.FORMS, "nll_loss2d_forward", pytest.fail)
    dist_repro.init(1)
    assert bits(accepted_calls()) == expected


class Volumes(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.decoder = nn.MaxPool3d(2, return_indices=True), nn.ModuleList([nn.MaxUnpool3d(2)])

    def forward(self, x):
        return self.decoder[0](*self.pool(x))


def test_an_op_without_a_form_names_its_layer_and_what_to_use():
    dist_repro.init(1)
    with pytest.raises(ReproError, match=r"nn.MaxUnpool3d does not have.* at Volumes.decoder.0\. Use nn.Upsample"):
        Volumes()(torch.ones(1, 1, 2, 2, 2, device=DEVICE))


class Refusing(cases.TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if cases.name_of(operator) in REFUSED:
            return cases.by_cuda_kernel(operator, *args)
        return operator(*args, **(kwargs or {}))


LAYERS = {
    "FractionalMaxPool2d": (lambda: nn.FractionalMaxPool2d(2, output_size=2), torch.ones(1, 1, 4, 4)),
    "FractionalMaxPool3d": (lambda: nn.FractionalMaxPool3d(2, output_size=2), torch.ones(1, 1, 4, 4, 4)),
    "ReflectionPad3d": (lambda: nn.ReflectionPad3d(1), torch.ones(1, 1, 2, 2, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_so_does_one_in_a_backward_pass(name):
    dist_repro.init(1)
    make, x = LAYERS[name]
    model = nn.Sequential(nn.Identity(), make())
    with pytest.raises(ReproError, match=rf"nn.{name}.* at Sequential.1\. Use nn\."), Refusing():
        model(x.to(DEVICE, copy=True).requires_grad_()).sum().backward()


@pytest.mark.parametrize("name", REFUSED)
def test_each_refusal_has_a_remedy_and_is_a_runtime_error(name):
    with pytest.raises(RuntimeError, match=r"does not have a deterministic implementation.*\. (Use|Add|Sample) "):
        registration.refusals.refuser(name)()


def test_a_model_that_unpools_resumes(tmp_path):
    """The one op that a CPU refuses too."""

    def train(path, total):
        dist_repro.init(1)
        net = nn.Conv2d(1, 2, 3).to(DEVICE)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with dist_repro.Run(path, {"net": net, "optimizer": optimizer}) as run:
            run.resume()
            for _ in run.steps(total):
                optimizer.zero_grad()
                pooled = F.max_pool2d(net(torch.randn(2, 1, 9, 9, device=DEVICE)), 3, 2, return_indices=True)
                F.max_unpool2d(*pooled, 3, 2).square().mean().backward()
                optimizer.step()
        return bits(net)

    assert train(tmp_path / "a", 2) != train(tmp_path / "a", 4) == train(tmp_path / "b", 4)
