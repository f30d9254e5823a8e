import pytest

from tests.conftest import ENVIRONMENT
from tests.harness.pool import Pool
from tests.harness.processes import forking, mpirun, torchrun
from tests.harness.torch_ranks import join_group


def join_horovod():
    import horovod.tensorflow.keras as hvd

    import dist_repro

    dist_repro.init(0)
    hvd.init()
    return hvd.rank()


@pytest.fixture(scope="module")
def ranks():
    """Three of them, in this environment's framework."""
    launcher, set_up = (mpirun, join_horovod) if ENVIRONMENT == "horovod" else (torchrun, join_group)
    pool = Pool(lambda: launcher(3), 3, set_up, forking())
    yield pool
    pool.close()
