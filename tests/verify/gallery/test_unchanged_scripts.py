"""Scripts that never import dist_repro: broken ones are caught at the right step, and sound ones raise no alarm."""

import sys

import pytest

from tests.harness.cli import COMMAND, diff, edited, found, verify
from tests.harness.processes import Process
from tests.verify.gallery.stock import JOB, after_step, augmented, in_step, set_up, without

EMA = [
    set_up("ema = torch.optim.swa_utils.AveragedModel(net)"),
    after_step("ema.update_parameters(net)"),
]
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
    "no seed": (1, [without("torch.manual_seed(0)")], (0, [0], "unseeded randomness")),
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
    "generators not restored": (1, [without('torch.set_rng_state(saved["rng"])')], (3, [0], "generators")),
    "NumPy's not restored": (1, [in_step("x = x + np.random.rand()")], (3, [0], "generators")),
    "optimizer not restored": (1, [without('optimizer.load_state_dict(saved["optimizer"])')], (3, [0], "optimizer")),
    "scheduler not restored": (1, [without('scheduler.load_state_dict(saved["scheduler"])')], (4, [0], "scheduler")),
    "the epoch starts again": (1, [("index < step % 6", "False")], (3, [0], "data position")),
    "epochs start at 0": (1, [("range(step // 6, 3)", "range(3 - step // 6)")], (6, [0], "data position")),
    "weights saved in half precision": (
        1,
        [('saved["step"]', 'saved["step"]; net.half().float()')],
        (5, [0], "weights"),
    ),
    "buffers not restored": (
        1,
        [('saved["step"]', 'saved["step"]; net[1].reset_running_stats()')],
        (3, [0], "buffers"),
    ),
    "a counter": (
        1,
        [set_up("seen = 0"), in_step("seen += 1"), (".mean()", ".mean() * seen")],
        (3, [0], "forgotten state"),
    ),
    "a moving average": (1, EMA, (3, [0], "forgotten state")),
    "a wiped directory": (1, [set_up("shutil.rmtree(args.out); args.resume = False")], (5, [0], "wiped directory")),
    "stock DDP on 3 ranks": (3, [], (3, [0, 1, 2], "order of sums")),
    "a replica that drifts": (
        3,
        [after_step("net[0].bias.data += 1e-6 * ((step, rank) == (4, 1))")],
        (4, [1], "drift"),
    ),
}

SOUND = {
    "as it is": (1, []),
    "DDP on 2 ranks": (2, []),
    "DDP on 3 ranks, with the advice followed": (3, [PINNED]),
    "FSDP2": (3, SHARDED),
    "with workers": (1, [("DataLoader(data, 4,", "DataLoader(data, 4, num_workers=2, persistent_workers=True,")]),
    "with a moving average that is saved": (
        1,
        [
            *EMA,
            ("dict(net=net,", "dict(ema=ema, net=net,"),
            ('saved["step"]', 'saved["step"]; ema.load_state_dict(saved["ema"])'),
        ],
    ),
    "evaluating": (1, [after_step("with torch.no_grad(): net.eval(); [net(x) for x in loader]; net.train()")]),
    "with a timer and a log": (1, [after_step("print(began := time.time(), file=open(args.out + '/a.log', 'a'))")]),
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


def check(preloaded, tmp_path, ranks, changes, folder="{dir}"):
    options = ["--resume-with=--resume", *["--ranks", ranks] * (ranks > 1)]
    return preloaded.verify(edited(tmp_path, JOB, *changes), *options, arguments=[folder])


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_script_is_caught(preloaded, tmp_path, name):
    report = check(preloaded, tmp_path, *BROKEN[name][:2])
    step, ranks, _, cause = found(report)
    assert (step, ranks, cause) == BROKEN[name][2], report
    named = {
        "a counter": "`seen` at train.py:23 was 4 and is 1",
        "a moving average": "`ema`",
        "no seed": "first weights",
    }
    assert named.get(name, "") in str(report["first_difference"])


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_script_raises_no_alarm(preloaded, tmp_path, name):
    report = check(preloaded, tmp_path, *SOUND[name])
    assert (report["verdict"], report["findings"], report["notes"]) == ("exact", [], []), report
    assert report["not_covered"] == ["a resume from a save on SIGTERM"] * (name != "saving on SIGTERM")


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
    "rank 2 lags": (3, [PINNED, LAGGING, ("SLOW", "2")]),
    "rank 1 saves alone": (3, [PINNED, LAGGING, ("SLOW", "0"), *ALONE, (SAVE, f"rank == 1 and {SAVE}")]),
    "a thread saves": (1, [(SAVE, f"__import__('threading').Thread(target=write, args=[{COPIED}]).start()"), LATE]),
    "a pool saves": (
        1,
        [
            (SAVE, f"pool.submit(write, {COPIED})"),
            set_up("import concurrent.futures; pool = concurrent.futures.ThreadPoolExecutor(1)"),
            LATE,
        ],
    ),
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
    report = check(preloaded, tmp_path, *WRONG[name], folder="out")
    assert report["verdict"] == "exact" and "The resume was not checked" in report["not_covered"][0]
    assert [finding["cause"] for finding in report["findings"]] == [name.removesuffix(" in each epoch")] * bool(name)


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
    report = check(preloaded, tmp_path, 1, [export], folder="out")
    assert report["verdict"] == "exact"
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
