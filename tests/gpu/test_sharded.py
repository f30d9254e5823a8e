"""FSDP2 under the pinned reduction and under virtual ranks. gloo cannot gather a card's shards, so it needs NCCL."""

import pytest
import torch

from tests.harness.device import DEVICE
from tests.torch.transformer import on_all, train


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 on virtual ranks is not covered: it needs torch 2.13")
def test_three_processes_equal_one_and_the_unsharded_model(gpus, group_of_one, alone, tmp_path):
    (expected,) = alone.run(lambda: train(tmp_path / "unsharded", (), device=DEVICE))
    gpus.run(lambda: on_all(tmp_path / "run", device=DEVICE, stop=3))
    assert group_of_one.run(lambda: on_all(tmp_path / "run", device=DEVICE)) == [expected]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="Pinned FSDP2 is not covered: it needs torch 2.9")
def test_a_pinned_model_equals_as_many_virtual_ranks(gpus, alone, tmp_path):
    ((expected, _),) = alone.run(lambda: train(tmp_path / "unsharded", (), count=3, device=DEVICE))
    how = "stock" if DEVICE == "cuda" else "pinned"  # over NCCL the Run pins it
    assert gpus.run(lambda: on_all(tmp_path / "run", count=3, how=how, device=DEVICE))[0][0] == expected
