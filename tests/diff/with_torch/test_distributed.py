"""`diff` on what several ranks have saved: `torch.distributed.checkpoint` and DTensors."""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import dist_repro
from tests.harness.cli import diff


def save(folder):
    from torch.distributed._tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    dist_repro.init(0)
    layouts = {"rows": Shard(0), "again": Shard(0), "columns": Shard(1), "whole": Replicate(), "other": Shard(0)}
    for name, placement in layouts.items():
        weights = torch.arange(36.0).reshape(6, 6)
        weights[3, 1] += name == "other"
        state = {"model": {"w": weights, "scale": torch.tensor(2.0)}, "step": 7 + (name == "other")}
        if dist.get_rank() == 0:
            torch.save(state, folder / f"{name}.pt")
        state["model"]["w"] = distribute_tensor(weights, DeviceMesh("cpu", [0, 1, 2]), [placement])
        torch.save(state["model"]["w"], folder / f"{name}-{dist.get_rank()}.pt")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the oldest torch has only this deprecated name
            dcp.save_state_dict(state, dcp.FileSystemWriter(folder / name))


@pytest.fixture(scope="module")
def saved(three, tmp_path_factory):
    three.run(save, folder := tmp_path_factory.mktemp("saved"))
    return folder


def details(a, b):
    return {value["path"]: value["detail"] for value in diff(a, b)["values"]}


def test_folders_are_compared_as_whole_tensors(saved):
    for name in ("again", "columns", "whole", "rows.pt"):
        assert details(saved / "rows", saved / name) == {}
        found = details(saved / "other", saved / name)
        assert found == {"model.w": "float32 (6, 6), 1 of 36 elements, by at most 1", "step": "8 against 7"}


def test_every_value_in_a_shard_is_compared(saved, tmp_path):
    shards = [saved / name / "__1_0.distcp" for name in ("rows", "again", "other")]
    assert details(*shards[:2]) == {} and "model.w at [2, 0]" in details(*shards[1:])
    alone = [shutil.copy(shard, tmp_path / f"{index}.distcp") for index, shard in enumerate(shards)]
    assert details(*alone[:2]) == {} and len(details(*alone[1:])) == len(details(*shards[1:]))
    assert details(shards[0], alone[1]) == {}


def test_a_lost_or_short_shard_is_unusable(saved, tmp_path):
    shard = shutil.copytree(saved / "rows", tmp_path / "copy") / "__2_0.distcp"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "cut short" in diff(saved / "rows", shard.parent)["reason"]
    shard.unlink()
    assert shard.name in diff(saved / "rows", shard.parent)["reason"]


def test_a_dtensor_is_its_local_tensor_and_its_place(saved):
    assert details(saved / "rows-1.pt", saved / "again-1.pt") == {}
    assert list(details(saved / "rows-1.pt", saved / "other-1.pt")) == ["_local_tensor"]
    assert details(saved / "rows-0.pt", saved / "other-0.pt") == {}
    assert any("placements" in path for path in details(saved / "rows-0.pt", saved / "columns-0.pt"))
