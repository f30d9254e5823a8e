"""Broken torch scripts, each caught at the right step and rank with the right cause."""

import sys

import pytest

from tests.harness.cli import diff, edited, found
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


def exempting(name):
    """Without that, an object that `state` lacks is saved as a variable."""
    return "loader=loader))", f"loader=loader), exempt=[{name!r}])"


# With 12 steps in epochs of 5, verify saves after 5 and after 8. Then: ranks, changes, finding, names, forgotten.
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
        [("optimizer=optimizer, ", ""), exempting("optimizer")],
        (5, [0], "state", "forgotten state"),
        ["model", "scheduler"],
        ["optimizer (AdamW)"],
    ),
    "a forgotten scheduler": (
        1,
        [("scheduler=scheduler, ", ""), exempting("scheduler")],
        (5, [0], "state", "forgotten state"),
        ["optimizer"],
        ["scheduler (StepLR)"],
    ),
    "a forgotten scaler": (
        1,
        [*SCALER, exempting("scaler")],
        (5, [0], "gradients", "forgotten state"),
        ["the output of model.2 (Linear)"],
        ["scaler (GradScaler)"],
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_verify_catches(preloaded, tmp_path, name):
    ranks, changes, expected, names, forgotten = BROKEN[name]
    options = ["--ranks", ranks] * (ranks > 1)
    report = preloaded.verify(edited(tmp_path, JOB, *changes), "--steps=12", *options, arguments=["run"])
    assert (found(report), report["first_difference"]["names"], report["forgotten"]) == (expected, names, forgotten)


def test_what_state_lacks_and_code_between_steps_are_no_fault(preloaded, tmp_path):
    changes = [*SCALER, ("scheduler=scheduler, ", ""), (SCHEDULE, SCHEDULE[4:])]
    report = preloaded.verify(edited(tmp_path, JOB, *changes), "--steps=12", arguments=["run"])
    assert (report["verdict"], report["forgotten"], report["notes"]) == ("exact", [], [])


def test_diff_catches_another_thread_count(tmp_path):
    wide_sum = "            if run.steps_done == 2:\n                x = x * torch.randn(1 << 20).sum()\n"
    train = edited(tmp_path, JOB, (ZERO, ZERO + wide_sum))
    for job in [Process([sys.executable, train, tmp_path / n], {"OMP_NUM_THREADS": n}) for n in "12"]:
        job.finish()
    report = diff(tmp_path / "1", tmp_path / "2")
    assert found(report) == (2, [0], "gradients", "threads")
    assert report["environment"] == {"torch.threads": [1, 2]}


def test_a_sound_script_holds_on_other_worker_and_process_counts(preloaded, tmp_path):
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
        exempting("ema"),
        (SCHEDULE, SCHEDULE + "            ema.update_parameters(model)\n"),
    )
    report = preloaded.verify(train, "--ranks=3:2", "--workers=0:2", arguments=["run"])
    assert [check["verdict"] for check in report["checks"]] == ["exact"] * 5
    assert report["forgotten"] == ["ema (AveragedModel)"]
    assert "a resume loses it" in report["notes"][0]
    assert report["not_covered"] == [] and len(report["covered"]) == 4, report

    Process([sys.executable, train, tmp_path / "real"]).finish()
    replay = preloaded.report(
        tmp_path, "replay", "real", "--steps=3:6", "--ranks=2", "--", sys.executable, train, "real"
    )
    assert replay["verdict"] == "exact"


def test_a_stop_inside_an_accumulation(preloaded, tmp_path):
    update = "            optimizer.step()\n"
    every_third = (
        "            if {} % 3 == 2:\n                optimizer.step(), optimizer.zero_grad(), scheduler.step()\n"
    )
    changes = [(ZERO, ""), (update + SCHEDULE, every_third.format("run.steps_done"))]
    report = preloaded.verify(edited(tmp_path, JOB, *changes), arguments=["run"])
    assert report["verdict"] == "exact" and "inside an accumulation" in report["covered"][1]

    counted = [("for x in loader:", "for i, x in enumerate(loader):"), ("run.steps_done % 3", "i % 3")]
    report = preloaded.verify(edited(tmp_path, JOB, *changes, *counted), arguments=["run"])
    assert report["verdict"] == "exact"


def test_a_script_that_saves_only_by_hand_is_resumed_from_its_own_saves(preloaded, tmp_path):
    changes = [
        ("dist_repro.torch.DataLoader(data, batch_size=4, shuffle=True)", "data.split(4)"),
        (", loader=loader", ""),
        ("range(loader.epoch, 3)", "range(run.steps_done // 5, 3)"),
        ("\nrun.save()", "\n    run.save()"),
    ]
    report = preloaded.verify(edited(tmp_path, JOB, *changes), arguments=["run"])
    assert report["verdict"] == "exact"
    assert report["checks"][2]["detail"] == "killed at step 7, resumed at 5; killed at step 12, resumed at 10"
    assert "on SIGTERM" in report["not_covered"][0] and "where in an epoch" in report["not_covered"][1]
