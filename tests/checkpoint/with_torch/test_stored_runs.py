"""The PyTorch runs that release 58d009a stored open whole, and go on to that release's bits."""

import functools

import pytest

from tests.harness.stored import runs, torch_jobs

FSDP2 = pytest.param("fsdp2", marks=[pytest.mark.slow, pytest.mark.only_in("torch", "newest-torch")])
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("limited", "iterable", "virtual")]


@pytest.mark.parametrize("name", ["ddp", "limited", "iterable", "virtual", FSDP2])
def test_it_opens_whole(name):
    for rank, result in enumerate(runs.unbroken(name)):
        state, (epoch, position, weight) = runs.load_whole(name, rank), result["steps"][runs.SAVED - 1]
        assert state.keys() == {"model", "optimizer", "scheduler", "loader", "counts"}
        assert runs.bits(state["model"]["weight"].tolist()) == runs.bits(weight)
        assert (state["loader"]["epoch"], state["loader"]["position"]) == (epoch, position) == (1, 2)
        assert state["counts"] == {"updates": 2 if name == "limited" else runs.SAVED}


@pytest.mark.parametrize("name", ["ddp", "own_checkpoint", *SLOW, FSDP2])
def test_it_goes_on_to_the_same_bits(three, tmp_path, name):
    train = functools.partial(runs.on_ranks, three, getattr(torch_jobs, name))
    runs.check_resume(name, tmp_path, train, traced=name != "own_checkpoint")


@pytest.mark.usefixtures("any_environment")
def test_the_virtual_ranks_of_three_processes_go_on_in_one(tmp_path):
    result = torch_jobs.virtual(runs.copy("virtual", tmp_path / "resumed"))
    assert runs.bits(result) == runs.bits(runs.after_the_save("virtual")[0])
