import gc
import os
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import dist_repro
from dist_repro import job
from dist_repro.process import signals
from dist_repro.storage import locks
from tests.environments import ENVIRONMENTS, QUICK, foreign_paths, matches, suite_of
from tests.harness import stored
from tests.harness.pool import hide_heap
from tests.harness.torch_ranks import five, four, launch, one, release, three, two  # noqa: F401

gc.set_threshold(100_000)  # as in harness/startup
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask the network for a newer release
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

ENVIRONMENT = os.environ.get("TEST_ENVIRONMENT", QUICK)
collect_ignore = [*foreign_paths(ENVIRONMENT), *ENVIRONMENTS[ENVIRONMENT].spared.split()]


def is_too_slow(name, item):
    only_in = item.get_closest_marker("only_in")
    is_asked_for = only_in is not None and name in only_in.args
    is_quick_here = suite_of(item.path) in ENVIRONMENTS[name].only_quick.split()
    return is_quick_here and item.get_closest_marker("slow") is not None and not is_asked_for


def runs_in(name, item):
    environment, only_in = ENVIRONMENTS[name], item.get_closest_marker("only_in")
    is_whole = not matches(item.path, f"{environment.spared} {environment.sampled}")
    collected = is_whole and suite_of(item.path) in environment.suites.split()
    return collected and not is_too_slow(name, item) and (not only_in or name in only_in.args)


def left_to_others(item):
    """Whether this run of scripts/test has it on older or newer versions, and it does not ask for these."""
    others, company = ENVIRONMENTS[ENVIRONMENT].between.split(), os.environ.get("TEST_COMPANY", "").split()
    return not item.get_closest_marker("only_in") and any(name in company and runs_in(name, item) for name in others)


def unsampled(items, named):
    """The cases that this environment leaves to one that runs their files whole."""
    cases = defaultdict(list)
    for item in items:
        is_kept = item.path in named or item.get_closest_marker("only_in") or item.get_closest_marker("gpu")
        if matches(item.path, ENVIRONMENTS[ENVIRONMENT].sampled) and not is_kept:
            cases[item.path, item.originalname].append(item)
    return {item for of_one_test in cases.values() for index, item in enumerate(of_one_test) if index % 3}


def pytest_collection_modifyitems(config, items):
    named = {Path(argument.partition("::")[0]).resolve() for argument in config.args}
    left_out = unsampled(items, named)

    def belongs(item):
        """The quick environment has the packages of `torch`."""
        if is_too_slow(ENVIRONMENT, item) and item.path not in named:
            return False
        if item in left_out or left_to_others(item):
            return False
        only_in = item.get_closest_marker("only_in")
        return not only_in or ("torch" if ENVIRONMENT == QUICK else ENVIRONMENT) in only_in.args

    shard, shards = map(int, os.environ.get("TEST_SHARD", "0/1").split("/"))
    files = sorted({item.path for item in items if belongs(item)})[shard::shards]
    chosen = {item for item in items if item.path in files and belongs(item)}
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    # A suite's tests run together, so that one suite's idle ranks and servers are not started ahead of another's tests.
    items[:] = sorted(filter(chosen.__contains__, items), key=lambda item: suite_of(item.path))


settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def any_environment():
    with stored.any_environment():
        yield


@pytest.fixture(autouse=True)
def small_heap():
    hide_heap()


@pytest.fixture(autouse=True)
def no_job_left_over():
    yield
    dist_repro.set_deterministic(False)
    job._inherited().pop("dist_repro", None)
    locks.release_all()
    for listener in list(signals._listeners):  # or a run that is left over would act on a later test's signal
        listener.close()
