"""Two jobs and one directory, with no help from the file system's locks."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from dist_repro import ReproError
from dist_repro.storage import locks
from tests.harness import files
from tests.harness.numpy_job import new_run
from tests.harness.processes import ROOT, python

# The holder has not imported torch, as this process may have.
pytestmark = pytest.mark.usefixtures("any_environment")

HOLDER = """
    import os, shutil, sys, time
    from dist_repro.storage import locks
    from tests.harness.numpy_job import new_run, train
    path, locks.HEARTBEAT = sys.argv[1], 0.05
    if sys.argv[2] == "elsewhere":  # another host, or another container, under the same name
        locks._pid_space = lambda: "elsewhere"
    run, state = new_run(path, save_every=1)
    train(run, state, 1)
    shutil.copytree(path, f"{path}-backup")
    if os.fork():  # the child lives on, as a loader's worker may
        print("holding", flush=True)
        while not os.path.exists(f"{path}-go"):
            time.sleep(0.02)
        train(run, state, 2)
    while not os.path.exists(f"{path}-go"):
        time.sleep(0.02)
"""


@pytest.fixture
def hold(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_DYING", 0.1)
    started = []

    def start(where):
        started.append(python(HOLDER, tmp_path / "run", where))
        started[0].wait_for("holding")
        return started[0]

    yield start
    (tmp_path / "run-go").touch()
    started[0].kill()


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_live_job_keeps_others_out_and_a_dead_one_nobody(tmp_path, monkeypatch, hold, where):
    holder = hold(where)
    with pytest.raises(ReproError, match=rf"in use by another live job \(process {holder.popen.pid} on"):
        new_run(tmp_path / "run")
    holder.popen.kill()
    holder.popen.wait()
    monkeypatch.setattr(locks, "HEARTBEAT", 999 if where == "here" else 0.02)  # here, nothing is waited for
    assert new_run(tmp_path / "run")[0].resume() == 1


def test_a_job_of_the_last_release_keeps_others_out_only_while_it_lives(tmp_path, monkeypatch):
    code = """
        import sys, time
        sys.path.insert(0, sys.argv[1])
        from dist_repro.storage import locks
        from tests.harness.numpy_job import new_run, train
        assert locks.__file__.startswith(sys.argv[1])
        locks.HEARTBEAT = 0.05
        run, state = new_run(sys.argv[2], save_every=1)
        train(run, state, 1)
        print("holding", flush=True)
        time.sleep(999)
    """
    archive = subprocess.run(["git", "archive", "58d009a", "dist_repro"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    holder = python(code, tmp_path, tmp_path / "run")
    try:
        holder.wait_for("holding")
        with pytest.raises(ReproError, match=rf"in use by another live job \(process {holder.popen.pid} on"):
            new_run(tmp_path / "run")
    finally:
        holder.kill()
    assert (tmp_path / "run" / "lock").read_bytes()
    monkeypatch.setattr(locks, "HEARTBEAT", 0.02)
    assert new_run(tmp_path / "run")[0].resume() == 1


def test_a_copy_of_a_live_run_is_free(tmp_path, monkeypatch, hold):
    hold("here")
    monkeypatch.setattr(locks, "HEARTBEAT", 0.02)
    assert new_run(tmp_path / "run-backup")[0].resume() == 1


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_a_suspended_job_keeps_its_directory_or_never_saves_again(tmp_path, monkeypatch, hold, where):
    holder = hold(where)
    holder.popen.send_signal(signal.SIGSTOP)
    os.waitpid(holder.popen.pid, os.WUNTRACED)
    monkeypatch.setattr(locks, "HEARTBEAT", 0.02)
    if where == "here":
        with pytest.raises(ReproError, match="another live job"):
            new_run(tmp_path / "run")
    else:
        newcomer, _ = new_run(tmp_path / "run")
    holder.popen.send_signal(signal.SIGCONT)
    (tmp_path / "run-go").touch()
    output = holder.finish(succeeds=where == "here")
    assert files.saved_steps(tmp_path / "run") == ([1, 2] if where == "here" else [1])
    assert where == "here" or (f"another live job (process {os.getpid()}" in output and newcomer.resume() == 1)


@pytest.mark.parametrize("after_a_dead_job", [False, True])
def test_of_jobs_that_start_together_one_gets_in(tmp_path, monkeypatch, after_a_dead_job):
    monkeypatch.setattr(locks, "_DYING", 0.0)

    def contend(start, stay):
        if pid := os.fork():
            return pid
        try:
            while time.time() < start:
                pass
            run, _ = new_run(tmp_path)
            while stay and run and not (tmp_path / "over").exists():
                time.sleep(0.01)
            os._exit(0)
        finally:
            os._exit(1)

    if after_a_dead_job:
        os.waitpid(contend(0, stay=False), 0)
        assert (tmp_path / "lock").exists()
    start = time.time() + 0.2
    waiting = {contend(start, stay=True) for _ in range(5)}
    deadline = time.monotonic() + 60
    while len(waiting) > 1 and time.monotonic() < deadline:
        waiting = {pid for pid in waiting if not os.waitpid(pid, os.WNOHANG)[0]}
        time.sleep(0.01)
    (tmp_path / "over").touch()
    assert [os.waitpid(pid, 0)[1] for pid in waiting] == [0]


def test_one_process_may_reopen_its_run_and_lets_go_when_done(tmp_path):
    other = "import sys, dist_repro; dist_repro.init(1); dist_repro.Run(sys.argv[1], {})"
    path = tmp_path / "run"
    runs = [new_run(path)[0], new_run(path)[0]]
    shutil.rmtree(path)
    runs.append(new_run(path)[0])
    del runs[:2]
    assert "another live job" in python(other, path).finish(succeeds=False)
    runs.clear()
    python(other, path).finish()
    assert not (path / "lock").exists()


def test_an_exit_handler_may_close_the_run(tmp_path):
    code = """
        import atexit, sys
        from tests.harness.numpy_job import new_run, train
        run, state = new_run(sys.argv[1])
        atexit.register(run.close)
        train(run, state, 3)
    """
    assert "Traceback" not in python(code, tmp_path).finish()
    assert files.saved_steps(tmp_path) == [3]
