"""Broken torch scripts, each caught at the right step and rank with the right cause."""

import sys

import pytest

from tests.harness.cli import diff, edited, found, verify
from tests.harness.processes import Process

JOB = """
import sys
import numpy as np, torch
from torch import nn
import dist_repro

job = dist_repro.init(1)
with dist_repro.shared("setup"):
    data = torch.randn(20 * job.world_size, 8)
    model = nn.Sequential(nn.Linear(8, 67), nn.Dropout(0.3), nn.Linear(67, 8))
if job.world_size > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
loader = dist_repro.torch.DataLoader(data, batch_size=4, shuffle=True)
run = dist_repro.Run(sys.argv[1], dict(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader))
run.resume()
for epoch in range(loader.epoch, 3):
    for x in loader:
        with run.step():
            optimizer.zero_grad()
            loss = (model(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
run.save()
"""

ZERO = "            optimizer.zero_grad()\n"
SCHEDULE = "            scheduler.step()\n"
AT_4_ON_RANK_1 = "            if (run.steps_done, job.rank) == (4, 1):\n                "
SCALER = [
    ("loader = ", "scaler = torch.amp.GradScaler('cpu', 1000.0, 1.7, growth_interval=2)\nloader = "),
    ("loss.backward()", "scaler.scale(loss).backward()"),
    ("optimizer.step()", "scaler.step(optimizer); scaler.update()"),
]

# With 12 steps in epochs of 5, verify saves after 8 and kills at 9. Then: ranks, changes, finding, names, forgotten.
BROKEN = {
    "an unseeded default_rng() on one rank": (
        3,
        [(ZERO, f"{ZERO}{AT_4_ON_RANK_1}x = x + np.random.default_rng().random()\n")],
        (4, [1], "module", "unseeded randomness"),
        ["model.0 (Linear)"],
        [],
    ),
    "a rank that drifts": (
        3,
        [(SCHEDULE, f"{SCHEDULE}{AT_4_ON_RANK_1}model.module[0].bias.data += 1e-6\n")],
        (4, [1], "state", "drift"),
        ["model"],
        [],
    ),
    "a forgotten optimizer": (
        1,
        [("optimizer=optimizer, ", "")],
        (8, [0], "state", "forgotten state"),
        ["model", "scheduler"],
        ["optimizer (AdamW)"],
    ),
    "a forgotten scheduler": (
        1,
        [("scheduler=scheduler, ", "")],
        (8, [0], "state", "forgotten state"),
        ["optimizer"],
        ["scheduler (StepLR)"],
    ),
    "a forgotten scaler": (
        1,
        SCALER,
        (8, [0], "gradients", "forgotten state"),
        ["the output of model.2 (Linear)"],
        ["scaler (GradScaler)"],
    ),
    "a scheduler stepped outside the step": (
        1,
        [(SCHEDULE, SCHEDULE[4:])],
        (8, [0], "state", "change between steps"),
        ["scheduler"],
        [],
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_verify_catches(tmp_path, name):
    ranks, changes, expected, names, forgotten = BROKEN[name]
    options = ["--ranks", ranks] * (ranks > 1)
    report = verify("--steps=12", *options, "--", sys.executable, edited(tmp_path, JOB, *changes), tmp_path / "run")
    assert (found(report), report["first_difference"]["names"], report["forgotten"]) == (expected, names, forgotten)


def test_diff_catches_another_thread_count(tmp_path):
    wide_sum = "            if run.steps_done == 2:\n                x = x * torch.randn(1 << 20).sum()\n"
    train = edited(tmp_path, JOB, (ZERO, ZERO + wide_sum))
    for job in [Process([sys.executable, train, tmp_path / n], {"OMP_NUM_THREADS": n}) for n in "12"]:
        job.finish()
    report = diff(tmp_path / "1", tmp_path / "2")
    assert found(report) == (2, [0], "gradients", "threads")
    assert report["environment"] == {"torch.threads": [1, 2]}


def test_a_sound_script_holds_on_other_worker_and_process_counts(tmp_path):
    train = edited(
        tmp_path,
        JOB,
        ("20 * job.world_size", "60"),
        (
            JOB[JOB.index("if job.world_size") : JOB.index("optimizer =")],
            "ranks = dist_repro.torch.VirtualRanks(3, model)\n",
        ),
        ("shuffle=True", "shuffle=True, virtual_ranks=3"),
        ("loss = (model(x) - x).square().mean()\n", "for part in ranks.each(x):\n"),
        ("loss.backward()", "    model(part).square().mean().backward()"),
        ("run.resume()", "ema = torch.optim.swa_utils.AveragedModel(model)\nrun.resume()"),
        (SCHEDULE, SCHEDULE + "            ema.update_parameters(model)\n"),
    )
    # torchrun would take --virtual for an abbreviation of its own options.
    report = verify("--ranks=3:2", "--workers=0:2", "--", sys.executable, train, tmp_path / "run", "--virtual")
    assert [check["verdict"] for check in report["checks"]] == ["exact"] * 5
    assert report["forgotten"] == ["ema (AveragedModel)"]
    assert "a resume loses it" in report["notes"][0]
