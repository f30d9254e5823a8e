import pytest
import torch
import torch.distributed as dist

from tests.harness.pool import Pool
from tests.harness.processes import forked, torchrun
from tests.harness.release import released_ranks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def join_group():
    dist.init_process_group("gloo")
    return dist.get_rank()


def pool(size, launcher=forked):
    ranks = Pool(lambda: launcher(size), size, join_group)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def three():
    yield from pool(3, torchrun)


@pytest.fixture(scope="module")
def release():
    """Three ranks of the last release."""
    with released_ranks(lambda: forked(3), 3, join_group) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def two():
    yield from pool(2)


@pytest.fixture(scope="session")
def five():
    yield from pool(5)
