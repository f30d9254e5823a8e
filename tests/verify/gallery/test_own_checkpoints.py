"""`verify` on a script that has `Run(None, ...)` and its own `torch.save`."""

JOB = """
import os, sys, torch, dist_repro
from torch import nn

job = dist_repro.init(1)
with dist_repro.shared("setup"):
    data = torch.randn(24 * job.world_size, 8)
    net = model = nn.Sequential(nn.Linear(8, 67), nn.BatchNorm1d(67), nn.Dropout(0.3), nn.Linear(67, 8))
if job.world_size > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
loader = dist_repro.torch.DataLoader.from_loader(torch.utils.data.DataLoader(data, 4, shuffle=True))
run = dist_repro.Run(None, dict(model=model, optimizer=optimizer, loader=loader))
path, count = sys.argv[1] + "/last.pt", 0
if os.path.exists(path):
    for part, saved in zip((net, optimizer, run), torch.load(path)):
        part.load_state_dict(saved)
for epoch in range(loader.epoch, 3):
    for x in run.steps(loader):
        count += 1
        optimizer.zero_grad()
        (model(x) - x).square().mean().mul(SCALE).backward()
        optimizer.step()
        if run.steps_done % 3 == 2 and job.rank == 0:
            torch.save([part.state_dict() for part in (net, optimizer, run)], path)
"""


def script(folder, scale="1"):
    (folder / "train.py").write_text(JOB.replace("SCALE", scale))
    return folder / "train.py"


def test_it_is_exact_on_three_ranks_and_with_other_workers(preloaded, tmp_path):
    report = preloaded.verify(script(tmp_path), "--ranks=3", "--workers=0:1", "--steps=8", arguments=["{dir}"])
    assert (report["verdict"], len(report["checks"]), report["notes"]) == ("exact", 4, []), report
    assert all(any(stop in text for text in report["covered"]) for stop in ("mid-epoch", "epoch's end"))


def test_a_counter_comes_back_and_an_exempt_one_is_named(preloaded, tmp_path):
    train = script(tmp_path, "count")
    assert preloaded.verify(train, "--steps=6", arguments=["{dir}"])["verdict"] == "exact"
    train.write_text(train.read_text().replace("loader=loader))", "loader=loader), exempt=['count'])"))
    found = preloaded.verify(train, "--steps=6", arguments=["{dir}"])["first_difference"]
    assert found["step"] == 3 and "`count` at train.py" in found["explanation"]


def test_without_dir_the_resume_is_checked_and_no_file_stays(preloaded, tmp_path):
    report = preloaded.verify(script(tmp_path), "--steps=6", arguments=["."])
    assert [check["verdict"] for check in report["checks"]] == ["exact"] * 3
    assert not (tmp_path / "last.pt").exists()
