"""What a `Run` does with an FSDP2 model that the script has not pinned. Here gloo goes by NCCL's name."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dist_repro
from dist_repro.torch import devices, settings
from dist_repro.torch.reduction import fsdp_hook
from tests.torch import transformer
from tests.torch.training import bits

pytestmark = pytest.mark.only_in("torch", "newest-torch")


@contextmanager
def named(config="cpu:nccl"):
    dist_repro.init(1)  # a process's first `init` notes whether NCCL has started
    with mock.patch.object(dist, "get_backend_config", lambda group: config):
        yield


def sharded():
    from torch.distributed.fsdp import fully_shard

    dist_repro.init(1)
    with dist_repro.shared("setup"):
        return fully_shard(nn.Linear(8, 9))


def test_it_is_pinned_over_nccl_and_keeps_its_bits_over_gloo(three, tmp_path):
    def train(name, config, how="stock"):
        with named(config):
            return transformer.on_all(tmp_path / name, count=3, how=how)

    over_gloo = three.run(train, "gloo", "cpu:gloo")
    assert three.run(train, "nccl", "cpu:nccl") == three.run(train, "pinned", "cpu:gloo", "pinned") != over_gloo
    assert three.run(train, "beside", "cpu:gloo,cuda:nccl") == over_gloo


@pytest.mark.parametrize("when", ["before", "after"])
def test_the_scripts_own_divisor_still_holds(three, when):
    def gradient(config):
        model = sharded()
        model.set_force_sum_reduction_for_comms(True)  # gloo has no other way to divide
        if when == "before":
            model.set_gradient_divide_factor(8.0)
        with named(config):
            run = dist_repro.Run(None, {"model": model})
        with run.step():
            if when == "after":
                model.set_gradient_divide_factor(8.0)
            model(torch.ones(8)).sum().backward()
        return fsdp_hook.is_pinned(model), model.bias.grad.full_tensor().tolist()

    assert three.run(gradient, "cpu:nccl") == [(True, [3 / 8] * 9)] * 3
    assert three.run(gradient, "cpu:gloo") == [(False, [3 / 8] * 9)] * 3


def test_a_reduction_that_should_not_add_is_refused(three):
    def case():
        with named():
            dist_repro.Run(None, {"model": (model := sharded())})
        model.set_force_sum_reduction_for_comms(False)
        model(torch.ones(8)).sum().backward()

    assert "only adds" in three.refusal(case)


def test_it_may_still_be_pinned_by_hand_afterwards(three):
    def case():
        with named():
            dist_repro.Run(None, {"model": (model := sharded())})
        dist_repro.torch.pin_reduction(model)
        model(torch.ones(8)).sum().backward()
        return model.bias.grad.full_tensor().tolist()

    assert three.run(case) == [[1] * 9] * 3


@pytest.mark.slow
def test_hybrid_sharding_is_pinned_too(four, tmp_path):
    def train(how):
        with named():
            return transformer.train(tmp_path / how, (2, 2), count=4, how=how)[0]

    assert four.run(train, "stock") == four.run(train, "virtual")


def test_a_pinned_model_is_not_told_that_nccl_came_first(three):
    def case():
        with named(), mock.patch.object(settings, "_nccl_came_first", True):
            dist_repro.Run(None, {"model": (model := sharded())})
        return fsdp_hook.is_pinned(model)

    assert all(three.run(case))


LEFT_ALONE = {
    "pin=False was passed": (lambda model: None, {"pin": False}),
    "has an all-reduce hook": (lambda model: model.set_all_reduce_hook(print), {}),
    "a reduce-scatter of its own": (lambda model: model.set_custom_reduce_scatter(object()), {}),
}


@pytest.mark.parametrize("cause", LEFT_ALONE)
def test_what_the_script_has_set_up_is_kept_and_named(three, cause):
    def case():
        prepare, options = LEFT_ALONE[cause]
        prepare(model := sharded())
        with named():
            dist_repro.Run(None, {"model": model}, **options)
        return fsdp_hook.is_pinned(model)

    pinned, said = three.warned(case)
    assert pinned == [False] * 3 and cause in said


def test_on_one_process_the_buffer_is_kept_for_the_hooks_stream(one):
    """tests/gpu/test_sharded.py has this job on real streams."""

    def case():
        model, kept = sharded(), []
        ranks = dist_repro.torch.VirtualRanks(2, model)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "current_stream", lambda device: "the hook's")
            patch.setattr(torch.Tensor, "record_stream", lambda buffer, stream: kept.append((len(buffer), stream)))
            for _ in ranks.each():
                model(torch.ones(8)).sum().backward()
        return kept, bits(model.bias.grad.full_tensor()) == bits(torch.ones(9))

    assert one.run(case) == [([(81, "the hook's")] * 2, True)]
