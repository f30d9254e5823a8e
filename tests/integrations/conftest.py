import pytest

from tests.harness.pool import Pool
from tests.harness.preloaded import Preloaded
from tests.harness.processes import forking, torchrun
from tests.harness.release import RELEASES, released_ranks
from tests.harness.torch_ranks import join_group

TRAINERS = "lightning.pytorch", "transformers.trainer"


@pytest.fixture(scope="session")
def three():
    yield (ranks := Pool(lambda: torchrun(3), 3, join_group, forking(*TRAINERS)))
    ranks.close()


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    """Under torchrun, which the trainers recognise."""
    with released_ranks(request.param, lambda: torchrun(3), 3, join_group, forking(*TRAINERS)) as ranks:
        yield ranks


@pytest.fixture(scope="package")
def preloaded():
    yield (server := Preloaded(*TRAINERS, "sklearn.datasets"))
    server.close()
