"""ZeroRedundancyOptimizer, pipeline stages and FSDP1, at a fixed number of ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dist_repro
from tests.torch.training import bits, network


def resumes_exactly(folder, build, *, forget=()):
    def train(name, total):
        dist_repro.init(3)
        state, update, options = build()
        kept = {key: item for key, item in state.items() if key not in forget}
        with dist_repro.Run(folder / name, kept, save_every=3, exempt=["state"] if forget else [], **options) as run:
            run.resume()
            for _ in run.steps(total):
                state["optimizer"].zero_grad()
                update(torch.randn(6, 8))
                state["optimizer"].step()
                state["scheduler"].step()
        return bits(state["model"])

    train("b", 3)
    return train("b", 6) == train("a", 6)


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    state = {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}
    return state, lambda x: model(x).square().mean().backward(), {}


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model, rank = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2)), dist.get_rank()
    schedule = ScheduleGPipe(PipelineStage(model, rank, 3, torch.device("cpu")), 3, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}
    return state, lambda x: schedule.step(*[x] * (rank == 0), target=x), {"per_rank": ["model"]}


@pytest.mark.parametrize("build", [zero, pytest.param(pipeline, marks=pytest.mark.only_in("torch", "newest-torch"))])
def test_it_resumes_exactly(three, tmp_path, build):
    assert three.run(resumes_exactly, tmp_path, build) == [True] * 3
    assert three.run(lambda: resumes_exactly(tmp_path / "control", build, forget=["optimizer"])) == [False] * 3


@pytest.mark.only_in("torch")
def test_fsdp1_is_refused(three):
    def launch():
        from torch.distributed.fsdp import FullyShardedDataParallel

        dist_repro.init(3)
        dist_repro.Run(None, {"model": FullyShardedDataParallel(network(), device_id=torch.device("cpu"))})

    assert "sharded by FSDP1" in three.refusal(launch)
