"""Trainers' checkpoints of earlier releases, resumed with today's code, against that release's unbroken run."""

import pytest

from tests.integrations import jobs

#: For each trainer, what the unbroken run is given, and what the resumed one.
JOBS = {
    "lightning": lambda old, new: ((old, {}), (new, {"ckpt_path": old / "step=4.ckpt"})),
    "hugging_face": lambda old, new: ((old, {}), (new, {"resume": old / "checkpoint-4"})),
}


def train(name, path, options):
    return getattr(jobs, name)(path, **options)


@pytest.mark.parametrize("name", JOBS)
def test_a_trainer(release, three, tmp_path, name):
    unbroken, resume = JOBS[name](tmp_path / "old", tmp_path / "new")
    for (straight, all_draws), (resumed, draws) in zip(
        release.run(train, name, *unbroken), three.run(train, name, *resume)
    ):
        assert resumed == straight and draws[-1] == all_draws[-1]


def test_accelerate(release, three, tmp_path):
    straight = release.run(jobs.accelerate, tmp_path / "a")
    release.run(lambda: jobs.accelerate(tmp_path / "b", stop=9))
    assert [state for state, _ in three.run(jobs.accelerate, tmp_path / "b")] == [state for state, _ in straight]
