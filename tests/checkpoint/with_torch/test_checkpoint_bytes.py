"""A resumed run's last checkpoint beside the unbroken run's, as people compare them: by hash, or with `diff`."""

from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn

import dist_repro
from dist_repro.torch import DataLoader
from tests.harness import files
from tests.harness.cli import diff
from tests.torch.training import Stop

BATCHES = 3
SCHEDULES = [None, "each step", "each epoch"]


def train(path, epochs, stop, loop, schedule, seed=3):
    dist_repro.init(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = schedule and torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(torch.rand(2 * BATCHES, 4), batch_size=2, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    run = dist_repro.Run(path, state, save_every=1, keep=1)
    run.resume()
    with suppress(Stop):
        for _epoch in range(loader.epoch, epochs):
            for x in run.steps(loader) if loop == "steps" else loader:
                with nullcontext() if loop == "steps" else run.step():
                    if run.steps_done == stop:
                        raise Stop
                    optimizer.zero_grad()
                    model(x).square().mean().backward()
                    optimizer.step()
                    if schedule == "each step":
                        scheduler.step()
            if schedule == "each epoch":
                scheduler.step()
        run.save()


def last_checkpoint(path, epochs, stops, *habits, **options):
    for stop in *stops, None:
        train(path, epochs, stop, *habits, **options)
    (folder,) = path.glob("checkpoints/step-*")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("epochs", [2, 3])
def test_a_plain_steps_loop_writes_the_same_files_wherever_it_died(tmp_path, epochs, schedule):
    """In the first epoch a checkpoint still names each integer of the script that might count epochs, as `stop`."""

    def written(name, stops, **options):
        return files.contents(last_checkpoint(tmp_path / name, epochs, stops, "steps", schedule, **options))

    straight, steps = written("straight", []), range(1, epochs * BATCHES)
    assert [stop for stop in steps if written(str(stop), [stop]) != straight] == []
    assert written("again and again", steps[1::2]) == straight != written("control", [], seed=4)


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("loop", ["steps", "block"])
def test_diff_leaves_out_what_each_launch_has_seen_of_the_loop(tmp_path, loop, schedule):
    def last(name, stops, **options):
        return last_checkpoint(tmp_path / name, 2, stops, loop, schedule, **options)

    straight = last("straight", [])
    assert diff(straight, last("died in each step", range(1, 2 * BATCHES)))["verdict"] == "identical"
    assert diff(straight, last("control", [], seed=4))["verdict"] == "different"
