import os

import pytest

from tests.conftest import ENVIRONMENT
from tests.harness.pool import Pool
from tests.harness.processes import forking, mpirun, torchrun

os.environ["HF_HUB_OFFLINE"] = "1"


def join_group():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return dist.get_rank()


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
