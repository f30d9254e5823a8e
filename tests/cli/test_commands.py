"""`verify`'s conduct, and `inspect`, `run` and `doctor`. tests/verify/gallery has what verify finds."""

import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from tests.harness import files
from tests.harness.cli import COMMAND, NUMPY_JOB, cli, edited, here, verify
from tests.harness.processes import Process, eventually, variables

LOG = "    run.log(loss=weights.sum())\n"

UNDECIDED = {
    "crashes": (
        [(LOG, "    assert run.steps_done < 3, 'the [bold] reason'\n")],
        [],
        r"AssertionError: the [bold] reason",
    ),
    "crashes on resuming": ([("run.resume()\n", "")], [], "Call run.resume()"),
    "makes no Run": ([("run = ", "sys.exit()\nrun = ")], [], "never made a dist_repro.Run"),
    "takes no step": ([(": 12", ": 0")], [], "took no step"),
    "takes one step": ([(": 12", ": 1")], [], "train for longer"),
    "ends early": ([], ["--kill-at=20"], "before the kill point"),
    "hangs": ([(LOG, "    time.sleep(999)\n")], ["--timeout=1"], "took no step for 1 s"),
    "has no loader": ([], ["--workers=0:2"], "`state` holds none"),
    "has a bad count": ([], ["--ranks=3:"], "Pass N or N:M"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNDECIDED)
def test_verify_could_not_tell(tmp_path, name):
    changes, options, reason = UNDECIDED[name]
    report = verify(*options, "--", sys.executable, edited(tmp_path, NUMPY_JOB, *changes), tmp_path / "run")
    assert report["verdict"] == "could not tell" and reason in report["reason"]


def test_verify_refuses_what_it_cannot_start():
    assert "no program" in verify("--", "no-such-program")["reason"]
    assert "launcher of its own" in verify("--ranks=2", sys.executable, "-m", "torch.distributed.run", "x.py")["reason"]


def test_verify_stops_early_and_leaves_the_users_run_alone(tmp_path):
    command = [sys.executable, edited(tmp_path, NUMPY_JOB), tmp_path / "run"]
    Process(command).finish()
    before = files.contents(tmp_path)
    (tmp_path / "tmp").mkdir()
    done = cli("verify", "--steps=6", "--kill-at=3", *command, env={"TMPDIR": tmp_path / "tmp"})
    assert done.returncode == 0 and "6 steps on" in done.stdout and "killed at step 3, resumed at 2" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    assert files.contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, None])
def test_verify_leaves_no_process_behind(tmp_path, ending):
    orphan = "os.system('setsid sleep 999 &'); time.sleep(0.2)\n"
    pause = [(LOG, "    time.sleep(999)\n")] if ending else []
    train = edited(tmp_path, NUMPY_JOB, ("run.resume()\n", f"run.resume()\n{orphan}"), *pause)
    marked = {"TMPDIR": tmp_path, "TEST_MARK": tmp_path}

    def left():
        found = psutil.process_iter(["status", "environ", "name"])
        alive = [one.info for one in found if one.info["status"] != "zombie"]
        return [one["name"] for one in alive if (one["environ"] or {}).get("TEST_MARK") == str(tmp_path)]

    # A shell that starts the tests in the background has them ignore SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    job = Process([*COMMAND, "verify", sys.executable, train, tmp_path / "run"], marked)
    signal.signal(signal.SIGINT, before)
    eventually(lambda: "sleep" in left(), lambda: job.output)
    if ending:
        job.popen.send_signal(ending)
    job.finish(succeeds=not ending)
    assert not left()
    assert not list(tmp_path.glob("dist-repro-*"))


@pytest.mark.parametrize("plain", [False, True])
def test_a_terminal_gets_colour_unless_no_color_is_set(tmp_path, plain):
    Process([sys.executable, edited(tmp_path, NUMPY_JOB), tmp_path]).finish()
    ours, theirs = pty.openpty()
    env = variables({"NO_COLOR": "1" if plain else None, "TERM": "xterm"})
    subprocess.run([*COMMAND, "diff", tmp_path, tmp_path], stdout=theirs, env=env, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert b"Identical" in shown and (b"32m" in shown) != plain


def test_inspect_checks_every_checkpoint_and_changes_nothing(tmp_path):
    Process([sys.executable, edited(tmp_path, NUMPY_JOB), tmp_path]).finish()
    assert here("inspect", tmp_path).exit_code == 0
    files.flip_bit(victim := files.file_of(tmp_path, 10, "tensors"))
    before = files.contents(tmp_path)
    done = here("inspect", "--json", tmp_path)
    report = json.loads(done.output)
    assert [(found["step"], found["whole"]) for found in report["checkpoints"]] == [(5, True), (10, False), (12, True)]
    assert (done.exit_code, report["seed"], report["trace"]) == (1, "1", {"ranks": [0], "steps": 12})
    assert "numpy" in report["environment"] and victim.name in report["checkpoints"][1]["problem"]
    assert [here("inspect", path).exit_code for path in (victim.parent, tmp_path / "nowhere")] == [1, 2]
    assert files.contents(tmp_path) == before


def test_run_sets_the_hash_seed_and_passes_everything_else_on():
    code = "import os, sys; print(os.environ['PYTHONHASHSEED'], sys.argv[1:]); sys.exit(7)"
    for given, expected in [(None, "0"), ("5", "5")]:
        done = cli("run", "--", sys.executable, "-c", code, "--help", "$HOME; *", env={"PYTHONHASHSEED": given})
        assert (done.returncode, done.stdout) == (7, f"{expected} ['--help', '$HOME; *']\n")
    assert cli("run", "no-such-program").returncode == 127


@pytest.mark.slow
def test_doctor_gives_each_finding_its_remedy():
    done = cli("doctor", "--json", env={"PYTHONHASHSEED": None, "CUBLAS_WORKSPACE_CONFIG": ":0:0"})
    levels = {
        found["setting"]: (found["level"], bool(found["remedy"])) for found in json.loads(done.stdout)["findings"]
    }
    assert levels == {"PYTHONHASHSEED": ("caution", True), "CUBLAS_WORKSPACE_CONFIG": ("problem", True)}
    assert done.returncode == 1


@pytest.mark.parametrize("command", ["verify", "diff", "inspect", "doctor", "run", "replay", "export"])
def test_help(command):
    assert command in here("--help").output and "Usage" in here(command, "--help").output


@pytest.mark.slow
def test_replay_leaves_the_run_alone(tmp_path):
    def replay(steps, *changes):
        command = [sys.executable, edited(tmp_path, NUMPY_JOB, *changes), tmp_path / "run"]
        done = cli("replay", tmp_path / "run", "--json", "--steps", steps, "--", *command)
        return done.returncode, json.loads(done.stdout)

    Process([sys.executable, edited(tmp_path, NUMPY_JOB), tmp_path / "run"]).finish()
    before = files.contents(tmp_path / "run")
    assert [replay(steps)[0] for steps in ("1:3", "7:12", "11:20", "5:5")] == [0, 0, 2, 2]
    status, report = replay("6:9", (LOG, "    weights += run.steps_done == 7\n" + LOG))
    assert (status, report["first_difference"]["step"]) == (1, 7)
    assert files.contents(tmp_path / "run") == before


def test_a_name_that_the_terminal_cannot_show(tmp_path):
    Process([sys.executable, edited(tmp_path, NUMPY_JOB, ("run.save()", "run.save(tag='\\u6700')")), tmp_path]).finish()
    assert cli("inspect", tmp_path, env={"PYTHONIOENCODING": "ascii"}).returncode == 0
