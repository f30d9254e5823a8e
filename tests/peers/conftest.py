import os

import pytest

from tests.harness.preloaded import Preloaded
from tests.harness.processes import torchrun
from tests.harness.release import released_ranks
from tests.torch.conftest import join_group, three  # noqa: F401

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")


@pytest.fixture(scope="module")
def release():
    """Under torchrun, which the trainers recognise."""
    with released_ranks(lambda: torchrun(3), 3, join_group) as ranks:
        yield ranks


@pytest.fixture(scope="package")
def preloaded():
    yield (server := Preloaded("lightning.pytorch", "transformers.trainer", "sklearn.datasets"))
    server.close()
