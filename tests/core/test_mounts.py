"""Network file systems and mounted buckets, imitated by the errors that they give."""

import errno
import os
import stat

import pytest

from dist_repro import ReproError
from dist_repro.storage import locks
from tests.harness.numpy_job import finish, new_run
from tests.harness.processes import python


def test_a_mount_that_cannot_rename_is_refused_at_the_start(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(os, "rename", refuse)
    with pytest.raises(ReproError, match="mounted bucket, pass its URL"):
        new_run(tmp_path)
    assert os.listdir(tmp_path) == ["lock"]


@pytest.mark.parametrize(("number", "saves"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_a_directory_that_cannot_be_synced(tmp_path, monkeypatch, number, saves):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, "refused")

    monkeypatch.setattr(os, "fsync", sync)
    if saves:
        assert finish(tmp_path, 2, save_every=2)[1] == finish(tmp_path, 2)[1]
    else:
        with pytest.raises(ReproError, match="Cannot write"):
            finish(tmp_path, 2, save_every=2)


@pytest.mark.parametrize("alive", [True, False])
def test_another_hosts_lock_counts_while_its_heart_beats(tmp_path, monkeypatch, alive):
    code = f"""
        import socket, sys, time
        from dist_repro.storage import locks
        from tests.harness.numpy_job import new_run
        socket.gethostname, locks.HEARTBEAT = lambda: "elsewhere", {0.05 if alive else 999}
        run, _ = new_run(sys.argv[1])
        print("holding", flush=True)
        time.sleep(999)
    """
    monkeypatch.setattr(locks, "HEARTBEAT", 2.0 if alive else 0.02)
    monkeypatch.setattr(locks, "_DYING", 0.1)
    holder = python(code, tmp_path)
    try:
        holder.wait_for("holding")
        if alive:
            with pytest.raises(ReproError, match=r"on elsewhere\).* remove the file `lock`"):
                new_run(tmp_path)
        else:
            assert new_run(tmp_path)[0].save().exists()
    finally:
        holder.kill()
