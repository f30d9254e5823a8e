"""torchvision's models that need our kernels. On a CPU one small one shows that this file works."""

import pytest
import torch

import dist_repro
from tests.harness.device import DEVICE
from tests.torch.kernels import zoo
from tests.torch.training import bits

NAMES = ["lraspp_mobilenet_v3_large", "alexnet", "googlenet", "fcn_resnet50", "s3d", "raft_small"]


@pytest.mark.skipif(not zoo.has_torchvision(), reason="Whole models are not covered: torchvision is not installed")
@pytest.mark.parametrize("name", NAMES if DEVICE == "cuda" else NAMES[:1])
def test_its_gradients_repeat_in_strict_mode(alone, name):
    def gradients(mixed):
        dist_repro.init(1)
        model, loss = zoo.vision_model(name, DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            value = loss()
        value.backward()
        return bits([parameter.grad for parameter in model.parameters()])

    for mixed in (False, True) if DEVICE == "cuda" else (False,):
        assert alone.run(gradients, mixed) == alone.run(gradients, mixed)
