import pytest
import tensorflow as tf

import dist_repro
from tests.tensorflow.pipelines import write_files

# Threads are fixed by the first op of the process, whichever test runs it.
tf.config.threading.set_intra_op_parallelism_threads(1)
tf.config.threading.set_inter_op_parallelism_threads(1)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not tf.config.list_physical_devices("GPU"):
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    dist_repro.init(11)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.fixture(scope="session", params=["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def mirrored(request):
    return tf.distribute.MirroredStrategy([device.name for device in tf.config.list_logical_devices(request.param)])
