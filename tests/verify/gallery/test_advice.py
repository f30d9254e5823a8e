"""The advice for each cause is applied as it is worded, and leads to the next cause or to "exact"."""

import pytest

from tests.harness.cli import edited
from tests.manual.pages import blocks
from tests.verify.gallery.stock import JOB, after_step, augmented, set_up, without

#: It has the order of nanoGPT's loop.
FETCHES_AHEAD = """
import os, sys, torch
torch.manual_seed(0)
data, model, step, path = torch.randn(64, 4), torch.nn.Linear(4, 1), 0, sys.argv[1] + "/last.pt"
optimizer, in_this_launch = torch.optim.AdamW(model.parameters()), 0
def get_batch():
    return data[torch.randint(64, [8])]
@torch.no_grad()
def estimate_loss():
    return model(get_batch()).square().mean()
if os.path.exists(path):
    saved = torch.load(path)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
X = get_batch()
while step < 6:
    if step % 3 == 0:
        print(estimate_loss())
        torch.save(dict(model=model.state_dict(), optimizer=optimizer.state_dict(), step=step), path)
    loss = model(X).square().mean()
    X = get_batch()
    loss.backward(), optimizer.step(), optimizer.zero_grad()
    step, in_this_launch = step + 1, in_this_launch + 1
"""
TUTORIAL = blocks("start", "python")[0]

#: A round has a cause, words of its advice, and the changes that those ask for.
RESTORE = (
    "generators",
    ["dist_repro.gather_rng_state()", "dist_repro.restore_rng_state() last", "dist_repro.init(0) at the top"],
    [
        ("import os, sys, torch", "import os, sys, torch, dist_repro; dist_repro.init(0)"),
        ("step=step", "step=step, rng=dist_repro.gather_rng_state()"),
        ('saved["step"]', 'saved["step"]; dist_repro.restore_rng_state(saved["rng"])'),
    ],
)
ISOLATED = "with dist_repro.isolate_rng():"
WIPE = set_up("if True: shutil.rmtree(args.out); args.resume = False")
VALIDATE = "step=step), path)", "step=step), path)\n            for x in torch.utils.data.DataLoader(data): pass"
DRIFT = after_step("net[0].bias.data += 1e-6 * (rank == 1)")

#: A script, its ranks and faults, and the rounds.
CASES = {
    "the tutorial's script": (
        TUTORIAL,
        1,
        [],
        [
            RESTORE,
            (
                "shuffle",
                ["generator=torch.Generator()", "loader.generator.manual_seed(epoch) before each epoch's loop"],
                [
                    ("shuffle=True", "shuffle=True, generator=torch.Generator()"),
                    ("    for index,", "    loader.generator.manual_seed(epoch)\n    for index,"),
                ],
            ),
        ],
    ),
    "a script that fetches ahead": (
        FETCHES_AHEAD,
        1,
        [],
        [
            RESTORE,
            (
                "stray draws",
                ["draws at train.py:16 and train.py:19.", ISOLATED],
                [("\nX = get", f"\n{ISOLATED} X = get"), ("print(est", f"{ISOLATED} print(est")],
            ),
            (
                "batch drawn ahead",
                ["`X` holds", "just before the loop"],
                [("step=step", "step=step, X=X"), ("while", 'if step: X = saved["X"]\nwhile')],
            ),
        ],
    ),
    "a script with many faults": (
        JOB,
        1,
        [
            ("torch.manual_seed(0)", "# unseeded"),
            WIPE,
            ('saved["step"]', 'saved["step"]; net.half().float()'),
            ("index < step % 6", "False"),
            VALIDATE,
        ],
        [
            ("unseeded randomness", ["dist_repro.init(0)"], [("# unseeded", "import dist_repro; dist_repro.init(0)")]),
            ("wiped directory", ["only when it is asked to start afresh"], [("if True:", "if not args.resume:")]),
            ("weights", ["full precision"], [without("net.half().float()")]),
            ("data position", ["skip that many"], [("if False", "if index < step % 6")]),
            (
                "stray draws",
                ["draws at train.py:48.", ISOLATED],
                [("for x in torch.utils", f"{ISOLATED}\n                for x in torch.utils")],
            ),
        ],
    ),
    "an order that goes on from the last epoch's": (
        JOB,
        1,
        [("sampler=sampler", "shuffle=True"), ("step % 3 == 0", "step == 6")],
        [
            (
                "data position",
                ["loader.generator.manual_seed(epoch)"],
                [("sampler.set_epoch(epoch)", "loader.generator.manual_seed(epoch)")],
            )
        ],
    ),
    "a dataset that draws": (
        JOB,
        1,
        augmented("torch.rand(8)", 0),
        [
            (
                "augmentation",
                ["dist_repro.init(0)", "DataLoader.from_loader(loader)", "run.epochs(total)", "run.state_dict()"],
                [
                    ("torch.manual_seed(0)", "import dist_repro; dist_repro.init(0)"),
                    set_up("loader = dist_repro.torch.DataLoader.from_loader(loader)"),
                    set_up("run = dist_repro.Run(None, dict(model=model, optimizer=optimizer, loader=loader))"),
                    ("range(step // 6, 3)", "run.epochs(3)"),
                    ("enumerate(loader)", "enumerate(run.steps(loader))"),
                    ("index < step % 6", "False"),
                    ("step=step", "step=step, run=run.state_dict()"),
                    ('saved["step"]', 'saved["step"]; run.load_state_dict(saved["run"])'),
                ],
            )
        ],
    ),
    "DDP": (
        JOB,
        3,
        [DRIFT],
        [
            ("drift", ["on rank 1", "on all ranks alike"], [without("net[0].bias.data += 1e-6 * (rank == 1)")]),
            (
                "order of sums",
                ["dist_repro.torch.pin_reduction(model) right after wrapping it"],
                [("Parallel(net)", "Parallel(net); import dist_repro; dist_repro.torch.pin_reduction(model)")],
            ),
        ],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_leads_to_exact(preloaded, tmp_path, name):
    script, ranks, changes, rounds = CASES[name]
    options = [f"--steps={8 if 'order' in name else 6}", *["--resume-with=--resume"] * (script is JOB)]
    options += ["--ranks", ranks] * (ranks > 1)
    for cause, words, remedy in rounds:
        report = preloaded.verify(edited(tmp_path, script, *changes), *options, arguments=["{dir}"])
        found = report["first_difference"]
        assert found and found["cause"] == cause, report
        assert all(part in found["explanation"] for part in words), found
        assert "in_this_launch" not in found["explanation"]
        changes = [*changes, *remedy]
    report = preloaded.verify(edited(tmp_path, script, *changes), *options, arguments=["{dir}"])
    assert report["verdict"] == "exact", report
