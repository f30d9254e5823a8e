"""SIGTERM to one rank makes all save the same step and exit with 75, and the resume repeats steps to check itself."""

import lightning.pytorch as pl
import pytest

from tests.integrations import hooked


def keeps_the_best(path):
    return [pl.callbacks.ModelCheckpoint(path, "best", monitor="held_out", save_on_exception=True)]


def lightning(path, terminate_at=None, resumes=False, size=24):
    options = {"module": {"terminate_at": terminate_at}, "source": "last" if resumes else None, "max_epochs": 3}
    saving = {"callbacks": keeps_the_best} if pl.__version__ >= "2.6" else {}
    return hooked.lightning(path, data=(hooked.Rows(size * hooked.processes()), hooked.Rows(6)), **options, **saving)


def hugging_face(path, terminate_at=None, resumes=False, size=48):
    data = hooked.Rows(size * hooked.processes()), hooked.Rows(6, noise=0)
    options = {"save_steps": 1000, "eval_steps": 12, "num_train_epochs": 3}
    return hooked.hugging_face(path, terminate_at=terminate_at, source=resumes or None, data=data, **options)


def with_other_inputs(job, path):
    stock = hooked.Net.forward
    hooked.Net.forward = lambda self, x, labels: stock(self, x * 2, labels)
    return job(path, resumes=True)


@pytest.mark.parametrize("job", [lightning, hugging_face])
@pytest.mark.parametrize("size", [1, pytest.param(3, marks=pytest.mark.only_in("peers"))])
def test_it_saves_exits_with_75_and_resumes_exactly(launch, tmp_path, job, size):
    straight, stopped = launch(size, job, tmp_path / "a"), launch(size, job, tmp_path / "b", terminate_at=1)
    assert [(leg.status, leg.error, leg.warnings) for leg in stopped] == [(75, "", ())] * size
    if size == 1:  # so that the step of the save is known, and check steps have followed it
        (changed,) = launch(1, with_other_inputs, job, tmp_path / "b")
        assert "The resume at step 2 is not exact" in changed.error
    resumed = launch(size, job, tmp_path / "b", resumes=True)
    assert [(leg.error, leg.warnings) for leg in straight + resumed] == [("", ())] * size * 2
    assert [leg.value[0] for leg in resumed] == [leg.value[0] for leg in straight]
    assert all(min(leg.value[1]["taken"], default=99) > 1 for leg in resumed)


@pytest.mark.parametrize("job", [lightning, hugging_face])
def test_a_signal_on_an_epochs_last_step_does_not_wait_for_the_evaluation(launch, tmp_path, job):
    (straight,), (stopped,) = launch(1, job, tmp_path / "a"), launch(1, job, tmp_path / "b", terminate_at=11)
    (resumed,) = launch(1, job, tmp_path / "b", resumes=True)
    assert (stopped.status, resumed.error) == (75, "")
    assert resumed.value[0] == straight.value[0] and resumed.value[1]["taken"][0] == 12
