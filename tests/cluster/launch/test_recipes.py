"""The recipes of launch/ and the examples, each run to the end and then again from a checkpoint in mid-epoch.

`cluster/horovod/test_verify.py` resumes horovod_records.py.
"""

import os
import re
import shutil
import sys

import psutil
import pytest

from tests.harness import files
from tests.harness.processes import ROOT, Process, forking


def weights(output):
    assert float(re.search(r"held-out accuracy: ([\d.]+)", output)[1]) > 0.9
    return re.search("weights sha256: ([0-9a-f]{64})", output)[1]


@pytest.mark.parametrize(
    ("recipe", "example"),
    [
        pytest.param("mpirun.sh", "mpi_numpy.py", marks=pytest.mark.only_in("tensorflow", "horovod")),
        pytest.param(None, "tensorflow_loop.py", marks=pytest.mark.only_in("tensorflow")),
        pytest.param("horovodrun.sh", "horovod_torch.py", marks=pytest.mark.only_in("horovod")),
        pytest.param("horovodrun.sh", "horovod_keras.py", marks=pytest.mark.only_in("horovod")),
    ],
)
def test_an_example_resumes_in_new_processes(tmp_path, recipe, example):
    def launch():
        command = [ROOT / "launch" / recipe if recipe else sys.executable, ROOT / "examples" / example, tmp_path]
        return Process(command, {"RANKS": 3, "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM": "ring"}).finish()

    straight = launch()
    kept, *later = files.saved_steps(tmp_path)
    for step in later:
        shutil.rmtree(files.file_of(tmp_path, step, "manifest").parent)
    resumed = launch()
    assert f"resumed at step {kept}" in resumed
    assert weights(resumed) == weights(straight)
    assert "ReproWarning" not in straight + resumed


@pytest.mark.only_in("launchers")
def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    def launch(recipe, name):
        command = [ROOT / "launch" / recipe, ROOT / "examples" / "digits.py", tmp_path / name, "--workers=0"]
        return Process(command, {"RANKS": 3, **forking("sklearn.datasets")})

    straight = launch("torchrun_one_node.sh", "straight").finish()
    job = launch("torchrun_restarts.sh", "restarted")
    job.wait_for("epoch 1,")
    ranks = [child for child in psutil.Process(job.popen.pid).children() if os.getsid(child.pid) == child.pid]
    ranks[-1].kill()
    restarted = job.finish()
    assert "resumed at step" in restarted
    assert weights(restarted) == weights(straight)
