"""Fixtures of ranks in a torch process group, for tests in any folder. Only the ranks import torch."""

import os
import sys

import pytest

from tests.harness import legs
from tests.harness.pool import Pool
from tests.harness.processes import forked, forking, torchrun
from tests.harness.release import RELEASES, released_ranks


def join_group():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return dist.get_rank()


def pool(size, launcher=forked, env=None):
    ranks = Pool(lambda: launcher(size), size, join_group, env)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def three():
    """Forked ranks share their string hashes and all that an import has drawn, so two environments start each anew."""
    yield from pool(3, torchrun, None if os.environ.get("TEST_ENVIRONMENT") in ("torch", "newest-torch") else forking())


def import_torch():
    import torch._dynamo  # noqa: F401 (init and every optimizer import it)

    import dist_repro.run.run
    import dist_repro.torch.framework  # noqa: F401

    return 0


@pytest.fixture(scope="session")
def launch():
    """`launch(size, function, ...)` runs a function as a job of its own, and returns each rank's `Leg`."""
    parent = Pool(lambda: [sys.executable], 1, import_torch)
    yield lambda *args, **kwargs: parent.run(lambda: legs.launch(*args, **kwargs))[0]
    parent.close()


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    """Three ranks of each earlier release."""
    with released_ranks(request.param, lambda: forked(3), 3, join_group) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def one():
    yield from pool(1)


@pytest.fixture(scope="session")
def four():
    yield from pool(4)


@pytest.fixture(scope="session")
def two():
    yield from pool(2)


@pytest.fixture(scope="session")
def five():
    yield from pool(5)
