"""`export`, and `diff` on .pt and .safetensors files."""

import argparse
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import dist_repro
from tests.harness.cli import diff, here


def model():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3), torch.nn.Linear(3, 5).bfloat16())
    return net.to(memory_format=torch.channels_last)


def test_an_export_has_the_models_own_names_and_bytes(tmp_path):
    dist_repro.init(0)
    net = model()
    run = dist_repro.Run(tmp_path / "run", {"net": net, "mean": np.arange(6.0).reshape(2, 3).T, "counts": {"a": 1}})
    run.save(tag="first")
    torch.save(net.state_dict(), tmp_path / "first.pt")
    for _ in run.steps(1):
        net[2].bias.data[1] += 1
    run.save()

    def export(*options):
        return here("export", tmp_path / "run", tmp_path / "out.safetensors", *options).exit_code

    assert export("--tag=first") == 0
    assert diff(tmp_path / "first.pt", tmp_path / "out.safetensors")["verdict"] == "identical"
    assert export() == 0
    loaded = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert all(torch.equal(value, loaded.pop(name)) for name, value in net.state_dict().items()) and not loaded
    (value,) = diff(tmp_path / "first.pt", tmp_path / "out.safetensors")["values"]
    assert value["path"] == "2.bias" and "bfloat16 (5,), 1 of 5 elements" in value["detail"]
    assert export("--entry=mean") == 0
    assert safetensors.torch.load_file(tmp_path / "out.safetensors")["mean"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert [export(option) for option in ("--entry=counts", "--entry=none", "--step=9")] == [2] * 3


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_whole_checkpoints_are_compared_without_running_their_code(tmp_path):
    for name, rate in [("a", 0.1), ("b", 0.1), ("c", 0.2)]:
        net = model()
        extras = {"args": argparse.Namespace(rate=rate), "rng": np.full(99, rate), "trap": Trap(str(tmp_path / "ran"))}
        torch.save(
            {"whole": net, "view": net[0].weight.data[1:, :, 0], "empty": torch.ones(0), **extras}, tmp_path / name
        )
    assert diff(tmp_path / "a", tmp_path / "b")["verdict"] == "identical"
    values = diff(tmp_path / "a", tmp_path / "c")["values"]
    assert (values[0]["path"], values[0]["detail"]) == ("args.rate", "0.1 against 0.2")
    assert [value["path"] for value in values[1:]] == ["rng"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_damaged_file_is_unusable(tmp_path, save):
    save({"w": torch.ones(99)}, tmp_path / "whole")
    data = (tmp_path / "whole").read_bytes()
    for damaged in (b"", b"text", data[:20], data[:-30]):
        (tmp_path / "damaged").write_bytes(damaged)
        assert diff(tmp_path / "whole", tmp_path / "damaged")["verdict"] == "unusable"
    assert diff(tmp_path / "whole", tmp_path)["verdict"] == "unusable"
