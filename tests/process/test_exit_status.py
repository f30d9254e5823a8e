"""The status with which a job ends once it has saved on a signal."""

import pytest

from dist_repro import ReproError
from tests.harness import files
from tests.harness.numpy_job import new_run
from tests.harness.processes import python

JOB = """
    import signal, sys
    from tests.harness.numpy_job import finish
    finish(sys.argv[1], 9, lambda step: step == 3 and signal.raise_signal(signal.SIGTERM))
"""


@pytest.mark.parametrize(("chosen", "status"), [(None, 75), ("143", 143)])
def test_the_launcher_may_choose_it(tmp_path, chosen, status):
    (job := python(JOB, tmp_path, env={"DIST_REPRO_EXIT_STATUS": chosen})).finish(succeeds=False)
    assert (job.popen.returncode, files.saved_steps(tmp_path)) == (status, [4])


@pytest.mark.parametrize("text", ["0", "256", "-1", "retry"])
def test_a_wrong_one_is_refused_before_training(tmp_path, monkeypatch, text):
    monkeypatch.setenv("DIST_REPRO_EXIT_STATUS", text)
    with pytest.raises(ReproError, match="from 1 to 255"):
        new_run(tmp_path)
