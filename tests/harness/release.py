"""Earlier releases, taken from git history. Bits may differ between processors, so no hash of a result is stored."""

import os
import subprocess
import tempfile
from contextlib import contextmanager

from tests.harness.pool import Pool
from tests.harness.processes import ROOT, variables

RELEASES = ("82b1026", "58d009a")


def _lock_elsewhere():
    """They leave their lock files behind, for whose heartbeat today's code would wait."""
    from dist_repro.storage import locks

    locks.NAME = "old-lock"


@contextmanager
def released_ranks(release, launcher, size, set_up, env=()):
    """A pool whose ranks import the release in place of this checkout."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", release, "dist_repro"], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"This test needs commit {release}. Run `git fetch --unshallow`."
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        paths = folder + os.pathsep + variables({})["PYTHONPATH"]
        ranks = Pool(launcher, size, set_up, dict(env, PYTHONPATH=paths))
        try:
            assert all(path.startswith(folder) for path in ranks.run(lambda: __import__("dist_repro").__file__))
            ranks.run(_lock_elsewhere)
            yield ranks
        finally:
            ranks.close()
