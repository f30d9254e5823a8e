from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import dist_repro
from dist_repro.torch import pin_reduction
from dist_repro.torch.reduction import all_reduce
from dist_repro.torch.reduction.p2p import GroupChannel
from tests.harness.processes import eventually
from tests.torch.training import bits

SIZES = (1, 2, 1000, 333, 7, 300_001)  # the last fills the first bucket, which old torch fixes at 1 MiB


class Echo(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, dtype):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(size, dtype=dtype) for size in SIZES)

    def forward(self, inputs):
        return sum((weight * x).float().sum() for weight, x in zip(self.weights, inputs))


def local_gradients(rank, dtype):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randn(size, generator=generator).to(dtype) for size in SIZES]


def reduced(dtype, bucket_mb, pin=True, ranks=None, device="cpu", **options):
    """The gradients of 3 passes over the same inputs. DDP regroups its buckets after the first."""
    dist_repro.init(0)
    group = dist.new_group(ranks) if ranks else None
    if ranks and dist.get_rank() not in ranks:
        return None
    # The weights are zeros on all ranks, and old gloo cannot broadcast bfloat16.
    with mock.patch("torch.nn.parallel.distributed._sync_module_states"):
        model = DistributedDataParallel(Echo(dtype).to(device), bucket_cap_mb=bucket_mb, process_group=group, **options)
    if pin:
        pin_reduction(model)
    passes = []
    for _ in range(3):
        model.zero_grad()
        model([x.to(device) for x in local_gradients(dist.get_rank(group), dtype)]).backward()
        passes.append(bits([weight.grad for weight in model.parameters()]))
    return passes


SPELLED_OUT = {
    1: lambda a: a,
    2: lambda a, b: a + b,
    3: lambda a, b, c: (a + b) + c,
    4: lambda a, b, c, d: (a + b) + (c + d),
    5: lambda a, b, c, d, e: ((a + b) + (c + d)) + e,
}


def expected(count, dtype, device="cpu"):
    means = []
    for leaves in zip(*(local_gradients(rank, dtype) for rank in range(count))):
        leaves = [leaf.to(device) for leaf in leaves]
        if dtype == torch.float16:
            means.append(SPELLED_OUT[count](*(leaf / count for leaf in leaves)))
        else:
            means.append(SPELLED_OUT[count](*leaves) / count)
    return bits(means)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("count", SPELLED_OUT)
def test_gradients_are_the_trees_whatever_the_buckets(five, count, dtype):
    members = list(range(5 - count, 5))
    for bucket_mb in (1e-6, 25):
        assert five.run(reduced, dtype, bucket_mb, True, members)[-count:] == [[expected(count, dtype)] * 3] * count


@pytest.mark.parametrize(("count", "group"), [(3, 8), (4, 2)])
def test_a_large_bucket_goes_in_pieces_with_the_same_bits(five, count, group):
    def case(bucket_mb):
        with mock.patch.multiple(all_reduce, _PIECE=3000, GROUP=group):
            return reduced(torch.float32, bucket_mb, True, list(range(count)))

    for bucket_mb in (1e-6, 25):
        assert five.run(case, bucket_mb)[:count] == [[expected(count, torch.float32)] * 3] * count


def test_stock_ddp_depends_on_the_buckets(three):
    assert three.run(reduced, torch.float32, 1e-6, False)[0][2] != three.run(reduced, torch.float32, 25, False)[0][2]


@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "find_unused_parameters", "static_graph"])
def test_ddp_options(three, option):
    assert three.run(lambda: reduced(torch.float32, 1e-6, **{option: True})) == [[expected(3, torch.float32)] * 3] * 3


def test_float16_does_not_overflow_where_the_mean_fits(three):
    def case():
        model = DistributedDataParallel(Echo(torch.float16))
        pin_reduction(model)
        model([torch.full((size,), 60000.0, dtype=torch.float16) for size in SIZES]).backward()
        return model.module.weights[0].grad.item()

    assert three.run(case) == [60000.0] * 3


def test_transfers_start_during_the_backward_pass(three):
    def case():
        model = DistributedDataParallel(nn.Sequential(*(nn.Linear(600, 600) for _ in range(4))), bucket_cap_mb=1e-6)
        pin_reduction(model)
        transfers, start = [], GroupChannel.start
        with mock.patch.object(GroupChannel, "start", lambda *args: transfers.append(1) or start(*args)):
            model(torch.ones(1, 600)).sum().backward()
            transfers.clear()
            # The last gradient is held back until the others are on their way.
            model.module[0].weight.register_hook(lambda _: eventually(lambda: len(transfers) >= 5, str) and None)
            model(torch.ones(1, 600)).sum().backward()
        return len(transfers)

    assert min(three.run(case)) > 5


def test_join_with_uneven_inputs(three):
    def case():
        model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
        pin_reduction(model)
        with model.join():
            for _ in range(1 + dist.get_rank()):
                model.zero_grad()
                model(torch.full((1, 1), 3.0)).sum().backward()
        return model.module.weight.grad.item()

    assert three.run(case) == [3.0, 2.0, 1.0]


def test_a_users_hook_is_never_replaced(three, tmp_path):
    def hooked():
        dist_repro.init(0)
        model = DistributedDataParallel(nn.Linear(2, 2))
        model.register_comm_hook(None, allreduce_hook)
        return model

    assert "already has a communication hook" in three.refusal(lambda: pin_reduction(hooked()))
    _, warning = three.warned(lambda: bool(dist_repro.Run(tmp_path, {"model": hooked()})))
    assert "no pinned reduction, because a DDP model has a communication hook" in warning


def test_what_cannot_be_pinned_is_refused(three):
    assert "after wrapping it" in three.refusal(lambda: pin_reduction(nn.Linear(1, 1)))
    sparse = three.refusal(lambda: pin_reduction(DistributedDataParallel(nn.Embedding(3, 3, sparse=True))))
    assert "sparse=False" in sparse
