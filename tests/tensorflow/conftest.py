import pytest
import tensorflow as tf

import dist_repro

# Threads are fixed by the first op of the process, whichever test runs it.
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not tf.config.list_physical_devices("GPU"):
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    dist_repro.init(11)
