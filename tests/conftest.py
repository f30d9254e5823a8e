import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import dist_repro
from dist_repro import job
from dist_repro.storage import locks
from tests.environments import ENVIRONMENTS, QUICK, foreign_folders

gc.set_threshold(100_000)  # as in harness/startup
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask the network for a newer release

ENVIRONMENT = os.environ.get("TEST_ENVIRONMENT", QUICK)
collect_ignore = foreign_folders(ENVIRONMENT) + ENVIRONMENTS[ENVIRONMENT].spared.split()


def runs_in(name, item):
    path, only_in = item.path.relative_to(Path(__file__).parent), item.get_closest_marker("only_in")
    collected = path.parts[0] in ENVIRONMENTS[name].tests.split() and str(path) not in ENVIRONMENTS[name].spared.split()
    return collected and (not only_in or name in only_in.args)


def left_to_others(item):
    """Whether this run of scripts/test has it on both older and newer versions."""
    others, company = ENVIRONMENTS[ENVIRONMENT].between.split(), os.environ.get("TEST_COMPANY", "").split()
    return bool(others) and all(name in company and runs_in(name, item) for name in others)


def pytest_collection_modifyitems(config, items):
    named = {Path(argument.partition("::")[0]).resolve() for argument in config.args}

    def belongs(item):
        """The quick environment has the packages of `torch`."""
        if ENVIRONMENT == QUICK and item.get_closest_marker("slow") and item.path not in named:
            return False
        if left_to_others(item):
            return False
        only_in = item.get_closest_marker("only_in")
        return not only_in or ("torch" if ENVIRONMENT == QUICK else ENVIRONMENT) in only_in.args

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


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
