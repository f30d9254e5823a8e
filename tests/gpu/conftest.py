"""Tests for a real card, which scripts/gpu runs. CUDA starts only in child processes, so that others can still fork."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dist_repro
from dist_repro.torch import devices
from tests.harness.device import DEVICE
from tests.harness.pool import Pool
from tests.harness.processes import torchrun


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE != "cuda":
        pytest.skip("needs a CUDA device")


def pool(backend, size):
    def set_up():
        job = dist_repro.init(0)
        if DEVICE == "cpu":
            devices.is_gpu = lambda tensor: True
        else:
            torch.cuda.set_device(job.local_rank % torch.cuda.device_count())
        if backend == "nccl" and 0 < torch.cuda.device_count() < size:
            # NCCL refuses two ranks on one card of one host. Told that they are on several, it uses sockets.
            os.environ.update(NCCL_HOSTID=f"host{job.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if backend:
            dist.init_process_group(backend if DEVICE == "cuda" else "gloo", timeout=timedelta(seconds=90))
            dist.all_reduce(total := torch.ones(1, device=DEVICE))
            assert total.item() == size
        return job.rank

    return Pool(lambda: torchrun(size), size, set_up)


@pytest.fixture(scope="session")
def gpus():
    """Three ranks, which share cards if there are fewer."""
    ranks = pool(backend := os.environ.get("TEST_BACKEND", "gloo"), 3)
    try:
        ranks.run(int)
    except (AssertionError, EOFError) as error:
        if backend == "nccl" and DEVICE == "cuda" and torch.cuda.device_count() < 3:
            pytest.skip(f"NCCL between ranks is not covered, since it does not start on one card: {error!s:.2000}")
        raise
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def alone():
    """One process with no group."""
    yield (rank := pool(None, 1))
    rank.close()


@pytest.fixture(scope="session")
def group_of_one():
    yield (rank := pool("nccl", 1))
    rank.close()
