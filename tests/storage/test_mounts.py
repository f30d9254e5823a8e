"""Network file systems and mounted buckets, imitated by the errors that they give."""

import errno
import os
import stat

import pytest

from dist_repro import ReproError
from tests.harness.numpy_job import finish, new_run


def test_a_mount_that_cannot_rename_is_refused_at_the_start(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(os, "rename", refuse)
    with pytest.raises(ReproError, match="mounted bucket, pass its URL"):
        new_run(tmp_path)
    assert os.listdir(tmp_path) == []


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
