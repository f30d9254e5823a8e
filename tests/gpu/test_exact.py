"""Exact runs on three ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dist_repro
from dist_repro.torch import DataLoader
from tests.harness.cli import diff
from tests.harness.device import DEVICE
from tests.torch.datasets import Draws, rows
from tests.torch.reduction import test_reduction
from tests.torch.training import Job, bits
from tests.torch.virtual import loops as virtual


class Layers(nn.Module):
    """A cuDNN convolution, a cuDNN RNN with its hidden dropout state, and attention."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(1, 16, 3, padding=1), nn.BatchNorm1d(16))
        self.rnn = nn.LSTM(16, 16, num_layers=2, dropout=0.3, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return self.attention(self.rnn(self.convolution(x[:, None]).transpose(1, 2))[0]).mean(1)[:, :4]


def test_a_resume_equals_straight(gpus, tmp_path):
    straight = gpus.run(lambda: Job(tmp_path / "a", device=DEVICE, net=Layers).train())
    gpus.run(lambda: Job(tmp_path / "b", device=DEVICE, net=Layers, save_every=7).train_until("step", 8))
    assert gpus.run(lambda: Job(tmp_path / "b", device=DEVICE, net=Layers, workers=2).train()) == straight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_pinned_reduction(gpus, dtype):
    def case():
        expected = [test_reduction.expected(dist.get_world_size(), dtype, DEVICE)] * 3
        return all(test_reduction.reduced(dtype, size, device=DEVICE) == expected for size in (1e-6, 25))

    assert all(gpus.run(case))


def test_masks_differ_by_rank_and_forked_workers_pin_memory(gpus):
    def case():
        dist_repro.init(1)
        mask = tuple(nn.functional.dropout(torch.ones(64, device=DEVICE)).tolist())
        batches = list(DataLoader(Draws(6), num_workers=2, pin_memory=DEVICE != "cpu", multiprocessing_context="fork"))
        assert all(batch.is_pinned() or DEVICE == "cpu" for batch in batches)
        assert rows(batches) == rows(DataLoader(Draws(6)))
        return mask

    masks = gpus.run(case)
    assert len(set(masks)) == len(masks)


def test_virtual_ranks(gpus, alone, tmp_path):
    (expected,) = alone.run(lambda: virtual.plain(tmp_path / "alone", device=DEVICE))
    assert gpus.run(lambda: virtual.plain(tmp_path / "all", device=DEVICE)) == [expected] * 3
    assert diff(tmp_path / "alone", tmp_path / "all")["verdict"] == "identical"


def test_whole_traces_compare(gpus, tmp_path):
    for name in "ab":
        gpus.run(lambda: Job(tmp_path / name, device=DEVICE, trace=range(3), save_every=5).train())  # noqa: B023
    assert [diff(tmp_path / "a", tmp_path / "b")[name] for name in ("verdict", "steps")] == ["identical", 15]


def test_bucket_views_with_clipping_resume_from_every_step(gpus, tmp_path):
    def train(path, total):
        dist_repro.init(1)
        net = nn.Sequential(nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 10)).to(DEVICE)
        model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = dist_repro.Run(path, {"model": model, "optimizer": optimizer}, save_every=1)
        run.resume()
        for _ in run.steps(total):
            optimizer.zero_grad()
            model(torch.randn(8, 64, device=DEVICE)).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return bits(model)

    def case():
        return [train(tmp_path / "resumed", total) for total in range(1, 21)][-1] == train(tmp_path / "straight", 20)

    assert all(gpus.run(case))
