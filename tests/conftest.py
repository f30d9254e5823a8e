import os

import pytest
from hypothesis import HealthCheck, settings

import dist_repro
from dist_repro import job
from dist_repro.data import cursor

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask the network for a newer release

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_job_left_over():
    yield
    dist_repro.set_deterministic(False)
    job._inherited().pop("dist_repro", None)
    cursor.live.clear()
