"""Scripts that never import dist_repro: broken ones are caught at the right step, and sound ones raise no alarm."""

import sys

import pytest

from tests.harness.cli import COMMAND, diff, edited, found, verify
from tests.harness.processes import Process
from tests.verify.gallery.stock import JOB, after_step, augmented, in_step, set_up, without

PINNED = set_up("__import__('dist_repro').torch.pin_reduction(model)")
SHARDED = [
    (
        "model = nn.parallel.DistributedDataParallel(net)",
        "from torch.distributed.fsdp import fully_shard; fully_shard(net)",
    ),
    ("torch.load(path)", "torch.load(path, weights_only=False)"),
]

#: Ranks, changes, and the step, ranks and cause.
BROKEN = {
    "Python's generator unseeded": (1, [in_step("x = x + random.random()")], (0, [0], "unseeded randomness")),
    "a fresh generator on one rank": (
        3,
        [in_step("x = x + np.random.default_rng().random() * ((step, rank) == (4, 1))")],
        (4, [1], "unseeded randomness"),
    ),
    "a fresh generator after an update that raised": (
        1,
        [
            set_up("from contextlib import suppress"),
            in_step("x = x + np.random.default_rng().random() * (step == 4)"),
            in_step("with suppress(ZeroDivisionError): step == 1 and optimizer.step(lambda: 1 / 0)"),
        ],
        (4, [0], "unseeded randomness"),
    ),
    "scheduler not restored": (1, [without('scheduler.load_state_dict(saved["scheduler"])')], (4, [0], "scheduler")),
    "a counter": (
        1,
        [set_up("seen = 0"), in_step("seen += 1"), (".mean()", ".mean() * seen")],
        (3, [0], "forgotten state"),
    ),
    "an average in a dict that is saved and not loaded": (
        1,
        [
            set_up("shadow = copy.deepcopy(net[0].state_dict())"),
            after_step("shadow['weight'].lerp_(net[0].weight.data, 0.1)"),
        ],
        (3, [0], "forgotten state"),
    ),
    "a result that is written at the end": (
        1,
        [
            ("// 6, 3)", "// 6, 1)"),
            set_up("total = 0.0"),
            after_step("total += loss.item(); step == 6 and np.save(args.out + '/total.npy', total)"),
        ],
        (5, [0], "saved file"),
    ),
}

SOUND = {
    "DDP on 2 ranks": (2, []),
    "FSDP2": (3, SHARDED),
    "with workers": (1, [("DataLoader(data, 4,", "DataLoader(data, 4, num_workers=2, persistent_workers=True,")]),
    "with timers, logs and its arguments in the checkpoint": (
        1,
        [
            set_up("held = open(args.out + '/held.pt', 'wb')"),
            after_step("print(began, file=open(args.out + '/a.ckpt', 'a'))"),
            after_step("held.write(bytes(1 << 16)); held.flush(); open(args.out + '/at.tsv', 'w').write(str(began))"),
            after_step("torch.save(torch.full([9999], began, dtype=float), args.out + '/times.pt')"),
            after_step("began = time.time()"),
            ("step=step", "step=step, began=began, args=vars(args)"),
        ],
    ),
    "warming up and evaluating with gradients": (
        1,
        [
            ("for epoch in", "net.eval(); net(data).sum().backward(); net.train()\nfor epoch in"),
            ("step=step), path)", "step=step), path)\n            net.eval(); net(data); net.train()"),
        ],
    ),
    "warming up with updates that it undoes": (
        1,
        [
            set_up("first = copy.deepcopy((net.state_dict(), optimizer.state_dict()))"),
            set_up("for _ in range(3): net(data).sum().backward(); optimizer.step()"),
            set_up("net.load_state_dict(first[0]); optimizer.load_state_dict(first[1])"),
        ],
    ),
    "with a module that prepares each batch": (
        1,
        [
            set_up("prepare = nn.BatchNorm1d(8, affine=False).eval()"),
            in_step("x = prepare(x)"),
            ("step=step), path)", "step=step), path)\n            prepare(data)"),
        ],
    ),
    "with a schedule that needs no count": (
        1,
        [
            ("StepLR(optimizer, 4,", "ExponentialLR(optimizer,"),
            without('scheduler.load_state_dict(saved["scheduler"])'),
            (", scheduler=scheduler", ""),
        ],
    ),
    "drawing where it does not matter": (1, [after_step("random.random()")]),
    "not shuffling": (1, [("(data, size, rank)", "(data, size, rank, shuffle=False)")]),
    "accumulating": (1, [("loss.backward()", "loss.backward(); model(2 * x).sum().backward()")]),
    "with a closure": (1, [("optimizer.step()", "optimizer.step(lambda: model(x).sum().backward())")]),
    "with activation checkpointing": (
        1,
        [
            set_up("from torch.utils.checkpoint import checkpoint"),
            ("model(x)", "checkpoint(model, x, use_reentrant=False)"),
        ],
    ),
    "saving on SIGTERM": (
        1,
        [
            set_up("import signal; stop = []; signal.signal(signal.SIGTERM, lambda *_: stop.append(1))"),
            ("step % 3 == 0", "step % 3 == 0 or stop"),
            ("step=step), path)", "step=step), path)\n            if stop: raise SystemExit(1)"),
        ],
    ),
}

#: They repeat exactly.
WRONG = {
    "same dropout": (3, [without("torch.manual_seed(1 + rank)")]),
    "same samples": (3, [("(data, size, rank)", "(data[:24], 1, 0)")]),
    "same order": (1, [without("sampler.set_epoch(epoch)")]),
    "same augmentation": (1, augmented("self.rng.random()", 2)),
    "same augmentation in each epoch": (1, augmented("self.rng.random()", 1)),
    "": (1, augmented("np.random.rand()", 2)),
}


def check(preloaded, tmp_path, ranks, changes, folder="{dir}", options=("--steps=6", "--resume-with=--resume")):
    """With 6 steps there is one kill, at step 5."""
    options = [*options, *["--ranks", ranks] * (ranks > 1)]
    return preloaded.verify(edited(tmp_path, JOB, *changes), *options, arguments=[folder])


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_script_is_caught(preloaded, tmp_path, name):
    report = check(preloaded, tmp_path, *BROKEN[name][:2])
    step, ranks, _, cause = found(report)
    assert (step, ranks, cause) == BROKEN[name][2], report
    named = {"a counter": "`seen` at train.py:23 was 4 and is 1"}
    assert named.get(name, "") in str(report["first_difference"])


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_script_raises_no_alarm(preloaded, tmp_path, name):
    report = check(preloaded, tmp_path, *SOUND[name])
    assert (report["verdict"], report["findings"], report["notes"]) == ("exact", [], []), report
    assert ("a resume from a save on SIGTERM" in report["not_covered"]) == (name != "saving on SIGTERM")


def test_every_save_is_resumed_from_and_followed_into_the_next_epoch(preloaded, tmp_path):
    evaluate = after_step("if step == 9: net.eval(); net(data); net.train()")
    report = check(preloaded, tmp_path, 1, [evaluate], options=["--resume-with=--resume"])
    assert (report["verdict"], report["not_covered"]) == ("exact", ["a resume from a save on SIGTERM"]), report
    assert report["covered"] == [
        "two runs of 18 steps",
        "a resume from a save in mid-epoch (steps 3 to 7)",
        "a further resume from a save at an epoch's end (steps 6 to 13)",
        "a further resume from a save at an epoch's end (steps 12 to 16)",
        "a further resume from a save in mid-epoch (steps 15 to 17)",
        "a resume from a save in mid-epoch and next to an evaluation (steps 9 to 17)",
        "the values in last-0.pt",
    ]


def test_a_fault_that_only_a_later_resume_shows(preloaded, tmp_path):
    frozen = set_up("net[0].requires_grad_(False)")
    thawed = "    sampler.set_epoch", "    epoch == 1 and net.requires_grad_()\n    sampler.set_epoch"
    changes = [frozen, thawed, ("step % 3 == 0", "step % 6 == 0")]
    assert found(check(preloaded, tmp_path, 1, changes, options=["--resume-with=--resume"]))[0] == 12


def test_a_lost_variable_is_followed_until_it_matters(preloaded, tmp_path):
    changes = [("// 6, 3)", "// 6, 9)"), set_up("seen = 0"), in_step("seen += 1; x = x * (1 + (seen > 45))")]
    report = check(preloaded, tmp_path, 1, changes, options=["--resume-with=--resume", "--kill-at=4"])
    assert found(report)[0] == 45 and "`seen`" in report["first_difference"]["explanation"]


@pytest.mark.parametrize("options", [["--resume-with=--resume"], []])
def test_a_resume_is_tried_without_dir(preloaded, tmp_path, options):
    changes = [without('optimizer.load_state_dict(saved["optimizer"])')]
    changes += [("if args.resume", "if os.path.exists(path)")] * (not options)
    report = check(preloaded, tmp_path, 1, changes, folder="out", options=["--steps=6", *options])
    assert found(report) == (3, [0], "state", "optimizer") and not (tmp_path / "out").exists()


SAVE = "torch.save(dict(saved, rng=torch.get_rng_state(), step=step), path)"
COPIED = "copy.deepcopy(dict(saved, rng=torch.get_rng_state(), step=step))"
#: Holds one rank before its third update until the others have made theirs, and have saved.
LAGGING = (
    "loss.backward()",
    "loss.backward()\n        while (rank, step) == (SLOW, 2) and not os.listdir(args.out): time.sleep(0.01)",
)
ALONE = [("last-{rank}", "last"), ("manual_seed(1 + rank)", "manual_seed(1)"), ("nn.BatchNorm1d(67)", "nn.ReLU()")]
LATE = set_up("def write(state): time.sleep(0.2); torch.save(state, path + '.new'); os.replace(path + '.new', path)")
SAVERS = {
    "rank 0 lags": (3, [PINNED, LAGGING, ("SLOW", "0")]),
    "rank 2 lags, and rank 1 saves alone": (
        3,
        [PINNED, LAGGING, ("SLOW", "2"), *ALONE, (SAVE, f"rank == 1 and {SAVE}")],
    ),
    "a thread saves": (1, [(SAVE, f"__import__('threading').Thread(target=write, args=[{COPIED}]).start()"), LATE]),
    "a pool saves": (
        1,
        [
            (SAVE, f"pool.submit(write, {COPIED})"),
            set_up("import concurrent.futures; pool = concurrent.futures.ThreadPoolExecutor(1)"),
            LATE,
        ],
    ),
    "a thread saves what a queue brings": (
        1,
        [
            (SAVE, f"states.put({COPIED})"),
            LATE,
            set_up("import queue, threading; states = queue.Queue()"),
            set_up("threading.Thread(target=lambda: list(map(write, iter(states.get, 0))), daemon=True).start()"),
        ],
    ),
    "a larger file comes first": (1, [after_step("step < 3 and torch.save(torch.zeros(99999), path + '.sample')")]),
    "another program saves": (1, [(SAVE, "os.fork() or os._exit(bool(" + SAVE + ")); os.wait()")]),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_save_is_dated_by_who_makes_it(preloaded, tmp_path, name):
    ranks, changes = SAVERS[name]
    options = "--resume-with=--resume", "--steps=5", *["--ranks", ranks] * (ranks > 1)
    report = preloaded.verify(edited(tmp_path, JOB, *changes), *options, arguments=["{dir}"])
    assert report["checks"][2]["detail"] == "killed at step 4, resumed at 3", report
    assert report["verdict"] == "exact"


@pytest.mark.parametrize("name", WRONG)
def test_what_repeats_but_is_wrong_is_reported(preloaded, tmp_path, name):
    ranks, changes = WRONG[name]
    report = check(preloaded, tmp_path, ranks, [*changes, ("step % 3 == 0", "False")], "out", ["--steps=12"])
    assert report["verdict"] == "exact" and "The resume was not checked" in report["not_covered"][0]
    assert [finding["cause"] for finding in report["findings"]] == [name.removesuffix(" in each epoch")] * bool(name)


def test_the_advice_for_the_same_augmentation_works(preloaded, tmp_path):
    advice = [
        ("torch.manual_seed(0)", "import dist_repro; dist_repro.init(0)"),
        ("num_workers=2,", "num_workers=2, worker_init_fn=dist_repro.worker_init,"),
    ]
    changes = [*WRONG["same augmentation"][1], *advice, ("step % 3 == 0", "False")]
    report = check(preloaded, tmp_path, 1, changes, "out", ["--steps=12"])
    assert (report["verdict"], report["findings"]) == ("exact", [])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ([("optimizer.step()", "pass")], "stepped a torch optimizer"),
        ([after_step("assert step < 4, 'the reason'")], "AssertionError: the reason"),
        ([("if args.resume", "if False")], "--resume-with"),
        ([("step % 3 == 0", "False")], "wrote no checkpoint"),
        ([set_up("import dist_repro.verify.inside.variables as ours; ours.live = None")], "not at fault"),
    ],
)
def test_could_not_tell(preloaded, tmp_path, changes, reason):
    report = check(preloaded, tmp_path, 1, changes)
    assert report["verdict"] == "could not tell" and reason in report["reason"], report


def test_what_torch_and_safetensors_write_reaches_no_original(preloaded, tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("last-0.pt", "net.safetensors"):
        (tmp_path / "out" / name).write_text("finished")
    export = after_step("__import__('safetensors.torch').torch.save_file(net.state_dict(), 'out/net.safetensors')")
    report = check(preloaded, tmp_path, 1, [export], folder="out", options=["--steps=6"])
    assert report["verdict"] == "exact" and "did not go on from its files" in report["not_covered"][0]
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["finished"] * 2


def test_a_temporary_folder_that_another_program_filled_is_not_left_behind(preloaded, tmp_path):
    build = "os.mkdir(d := f'build-{os.getpid()}'); os.system(f'touch {d}/a.o'); shutil.rmtree(d)"
    report = check(preloaded, tmp_path, 1, [set_up(build)])
    assert (report["verdict"], report["notes"], list(tmp_path.glob("build-*"))) == ("exact", [], [])


def test_under_torchrun_itself(tmp_path):
    options = "--ranks=3", "--kill-at=4", "--steps=6", "--resume-with=--resume"
    report = verify(*options, "--", sys.executable, edited(tmp_path, JOB), "{dir}", env={"PYTHONHASHSEED": 0})
    assert found(report) == (3, [0, 1, 2], "state", "order of sums")


def test_watching_changes_no_bit_and_shows_what_a_refactoring_changed(tmp_path):
    compiled = set_up("model = torch.compile(net, backend='aot_eager')")
    refactored = in_step("x = x / 3 * 3 if step == 5 else x")
    for name, changes in [("plain", []), ("a", []), ("b", [refactored])]:
        train = edited(tmp_path, JOB, compiled, *changes)
        watch = [*COMMAND, "run", "--trace", tmp_path / name, "--"] * (name != "plain")
        Process([*watch, sys.executable, train, tmp_path / name]).finish()
    assert diff(tmp_path / "plain/last-0.pt", tmp_path / "a/last-0.pt")["verdict"] == "identical"
    assert diff(tmp_path / "plain/last-0.pt", tmp_path / "b/last-0.pt")["verdict"] == "different"
    assert found(diff(tmp_path / "a", tmp_path / "b"))[:3] == (5, [0], "batch")
