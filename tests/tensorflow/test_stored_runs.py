"""The run of Keras's `fit` that release 58d009a stored opens whole, and goes on to that release's bits."""

import pytest

from tests.harness.stored import runs
from tests.harness.stored.keras_job import NAME, keras_fit


def test_it_opens_whole():
    state, (result,) = runs.load_whole(NAME), runs.unbroken(NAME)
    epoch, batch, kernel, _ = result["steps"][runs.SAVED - 1]
    assert state.keys() == {"model", "optimizer", "data"}
    assert (state["data"]["epoch"], state["data"]["position"]) == (epoch, batch + 1) == (1, 2)
    assert runs.bits(state["model"][0].ravel().tolist()) == runs.bits(kernel)


@pytest.mark.usefixtures("any_environment")
def test_it_goes_on_to_the_same_bits(tmp_path):
    runs.check_resume(NAME, tmp_path, lambda path, **options: [keras_fit(path, **options)])
