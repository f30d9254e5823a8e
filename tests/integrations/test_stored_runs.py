"""The trainers' checkpoints that release 58d009a stored go on to that release's bits."""

import functools

import pytest

from tests.harness.stored import runs, trainer_jobs


@pytest.mark.parametrize("name", ["lightning", "hugging_face"])
def test_it_goes_on_to_the_same_bits(three, tmp_path, name):
    runs.check_resume(name, tmp_path, functools.partial(runs.on_ranks, three, getattr(trainer_jobs, name)))
