"""The last release, taken from git history. Bits may differ between processors, so no hash of its results is stored."""

import os
import subprocess
import tempfile
from contextlib import contextmanager

from tests.harness.pool import Pool
from tests.harness.processes import ROOT, variables

RELEASE = "82b1026"


@contextmanager
def released_ranks(launcher, size, set_up, env=()):
    """A pool whose ranks import the release in place of this checkout."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE, "dist_repro"], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"This test needs commit {RELEASE}. Run `git fetch --unshallow`."
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        paths = folder + os.pathsep + variables({})["PYTHONPATH"]
        ranks = Pool(launcher, size, set_up, dict(env, PYTHONPATH=paths))
        try:
            assert all(path.startswith(folder) for path in ranks.run(lambda: __import__("dist_repro").__file__))
            yield ranks
        finally:
            ranks.close()
