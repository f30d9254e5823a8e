import gc
import os

import pytest
from hypothesis import HealthCheck, settings

import dist_repro
from dist_repro import job
from dist_repro.storage import locks
from tests.environments import ENVIRONMENTS, foreign_folders

gc.set_threshold(100_000)  # as in harness/startup
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask the network for a newer release

ENVIRONMENT = os.environ.get("TEST_ENVIRONMENT", "torch")
collect_ignore = foreign_folders(ENVIRONMENT) + ENVIRONMENTS[ENVIRONMENT].spared.split()


def pytest_collection_modifyitems(config, items):
    """A test marked `only_in(...)` belongs to those environments."""
    marks = {item: item.get_closest_marker("only_in") for item in items}
    config.hook.pytest_deselected(items=[item for item, mark in marks.items() if mark and ENVIRONMENT not in mark.args])
    items[:] = [item for item, mark in marks.items() if not mark or ENVIRONMENT in mark.args]


settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_job_left_over():
    yield
    dist_repro.set_deterministic(False)
    job._inherited().pop("dist_repro", None)
    locks.release_all()
