"""Keras jobs that earlier releases began, resumed with today's code, against that release's unbroken run."""

import sys

import pytest
import tensorflow as tf

from tests.harness import files
from tests.harness.release import RELEASES, released_ranks
from tests.tensorflow.training import Job


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    with released_ranks(request.param, lambda: [sys.executable], 1, lambda: 0) as process:
        yield process


def with_fit(path, stop=None):
    return Job(path, save_every=7, metrics=["accuracy"]).fit(stop)


def with_a_loop(path, stop=None):
    job = Job(path, save_every=7)
    return job.loop(tf.function(job.update), stop)


@pytest.mark.parametrize("train", [with_fit, with_a_loop])
def test_keras(release, tmp_path, train):
    (straight,) = release.run(train, tmp_path / "a")
    release.run(train, tmp_path / "b", 9)
    assert files.saved_steps(tmp_path / "b") == [7]
    assert train(tmp_path / "b") == straight
