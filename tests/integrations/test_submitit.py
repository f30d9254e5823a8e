"""submitit's own handler, on a job's last allowed timeout. tests/cluster/slurm has a job that it requeues."""

import signal
import types

import pytest
from submitit.core import job_environment, utils

from tests.harness import files
from tests.harness.numpy_job import finish


def test_the_save_is_made_with_default_settings_before_it_gives_up(tmp_path):
    job = types.SimpleNamespace(function=print, _timeout_min=0, _timeout_countdown=0)
    handler = job_environment.SignalHandler(types.SimpleNamespace(global_rank=0), None, job)
    before = signal.signal(signal.SIGUSR2, handler.checkpoint_and_try_requeue)
    try:
        with pytest.raises(utils.UncompletedJobError):
            finish(tmp_path, 9, lambda step: step == 3 and signal.raise_signal(signal.SIGUSR2))
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert files.saved_steps(tmp_path) == [4]
