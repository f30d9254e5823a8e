"""Crashes and errors at every file operation, locks, and saves in the background."""

import errno
import io
import itertools
import os
import shutil
import sys
import threading
import time
from datetime import timedelta

import pytest

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.storage.local import LocalFolder
from tests.harness import files
from tests.harness.numpy_job import finish, new_run, train
from tests.harness.processes import eventually, python

FILE_OPERATIONS = {"open", "write", "flush", "close", "fsync", "rename", "replace", "mkdir", "rmdir", "unlink"}


def save_prune_and_replace(path, fault, nth):
    """Calls `fault` just before the nth file operation. False if there are not that many."""
    run, state = new_run(path, save_every=2, keep=1, trace=False)
    run.resume()
    count = itertools.count()

    def watch(frame, event, function):
        owner = getattr(function, "__self__", None) if event == "c_call" else None
        of_files = isinstance(owner, io.IOBase) or getattr(owner, "__name__", "") in ("posix", "io", "_io")
        if of_files and function.__name__ in FILE_OPERATIONS and next(count) == nth:
            fault()

    sys.setprofile(watch)
    try:
        train(run, state, 4)
        state["counters"]["best"] = True
        run.save()
    finally:
        sys.setprofile(None)
    return next(count) > nth


def crash(path, nth):
    if (child := os.fork()) == 0:
        try:
            save_prune_and_replace(path, lambda: os._exit(9), nth)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


def fail(path, nth):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    try:
        return save_prune_and_replace(path, full, nth)
    except (ReproError, dist_repro.ReproWarning) as error:
        assert "No space left" in str(error)
        return True


@pytest.mark.parametrize("fault", [crash, fail])
@pytest.mark.slow
def test_a_fault_at_any_file_operation_loses_nothing(tmp_path, fault):
    straight = finish(tmp_path / "straight", 6)[1]
    finish(tmp_path / "start", 2, save_every=2, trace=False)
    starts = []
    for nth in itertools.count():
        path = shutil.copytree(tmp_path / "start", tmp_path / str(nth))
        if not fault(path, nth):
            break
        start, weights = finish(path, 6, save_every=2, keep=1)  # a warning of damage would fail the test
        assert (weights, files.checkpoints(path)) == (straight, ["step-000000000006"])
        starts.append(start)
    assert len(starts) > 40 and set(starts) == {2, 4}


def test_pruning_leaves_what_is_not_ours(tmp_path):
    (tmp_path / "checkpoints" / "step-5").mkdir(parents=True)
    for name in ("step-5/model.pt", ".writing-notes", "best.pt"):
        (tmp_path / "checkpoints" / name).write_text("mine")
    finish(tmp_path, 3, save_every=1, keep=1)
    assert files.checkpoints(tmp_path) == [".writing-notes", "best.pt", "step-000000000003", "step-5"]


def test_state_that_changes_during_a_save_is_not_committed(tmp_path, monkeypatch):
    run, state = new_run(tmp_path, keep=1, save_every=1)
    weights = train(run, state, 1)
    monkeypatch.setattr(os, "fsync", lambda _: state["weights"].__iadd__(1))
    with pytest.raises(ReproError, match="changed while it was being saved"):
        train(run, state, 2)
    assert dist_repro.load(tmp_path)["weights"].tobytes() == weights


@pytest.fixture
def slow_disk(monkeypatch):
    """Background writes wait until this is set, and then raise its `error` if it has one."""
    gate, write = threading.Event(), LocalFolder.write

    def gated(folder, *arguments):
        if threading.current_thread() is not threading.main_thread():
            assert gate.wait(60)
            if hasattr(gate, "error"):
                raise gate.error
        write(folder, *arguments)

    monkeypatch.setattr(LocalFolder, "write", gated)
    yield gate
    gate.set()


def test_a_background_save_has_the_bytes_of_a_blocking_one(tmp_path, slow_disk):
    for name in "blocking", "background":
        run, state = new_run(tmp_path / name, save_every=4, background=name == "background")
        train(run, state, 7)
        if name == "background":
            assert files.saved_steps(run.path) == []
            threading.Timer(0.2, slow_disk.set).start()
        train(run, state, 8)
    assert 4 in files.saved_steps(run.path)  # the second save has waited for the first
    assert dist_repro.load(run.path)["counters"] == {"seen": 8}
    assert files.contents(run.path / "checkpoints") == files.contents(tmp_path / "blocking" / "checkpoints")


def test_a_background_error_surfaces_at_the_next_step(tmp_path, slow_disk):
    run, state = new_run(tmp_path)
    run.save()
    train(run, state, 1)
    run.save(background=True)
    slow_disk.error = OSError(errno.EIO, "Input/output error")
    slow_disk.set()
    eventually(lambda: "dist_repro save" not in [thread.name for thread in threading.enumerate()], str)
    with pytest.raises(ReproError, match=r"step-0+1 .*Input/output error.*unharmed"):
        train(run, state, 9)
    assert (run.steps_done, files.checkpoints(tmp_path)) == (2, ["step-000000000000"])


@pytest.mark.parametrize("room", [1 << 30, 1 << 20])
def test_the_exit_waits_for_a_background_save_and_reports_its_error(tmp_path, room):
    code = """
        import resource, sys
        from tests.harness.numpy_job import new_run
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
        new_run(sys.argv[1], size=1 << 22)[0].save(background=True)
    """
    fits = room > 1 << 25
    assert ("File too large" in python(code, tmp_path, room).finish(succeeds=fits)) != fits
    assert files.saved_steps(tmp_path) == [0] * fits


@pytest.mark.parametrize("span", [timedelta(minutes=10), "10m", "600 s", " 10 minutes"])
def test_save_every_takes_a_time_span(tmp_path, monkeypatch, span):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    finish(tmp_path, 7, lambda _: clock.append(clock.pop() + 250), save_every=span)
    assert files.saved_steps(tmp_path) == [3, 6]


@pytest.mark.parametrize("span", ["10", "0s", "soon", "-1h", 2.5, timedelta(0), True])
def test_bad_time_spans(tmp_path, span):
    dist_repro.init(1)
    with pytest.raises(ReproError, match="time span"):
        Run(tmp_path, {}, save_every=span)
