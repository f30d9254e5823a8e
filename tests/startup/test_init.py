import logging
import random

import numpy as np
import pytest
import threadpoolctl

import dist_repro
from dist_repro import ReproError
from tests.harness.processes import python


def test_each_integer_seed_has_its_own_stream(monkeypatch):
    def stream(seed):
        assert type(dist_repro.init(seed).seed) is int
        return random.random(), np.random.rand()

    seeds = [0, -1, 1, 2**32 - 1, 2**32, 2**63, 2**200, np.int64(7)]
    draws = [draw for seed in seeds for draw in stream(seed)]
    assert len(set(draws)) == 2 * len(seeds)
    monkeypatch.setenv("DIST_REPRO_SEED", "7")
    assert stream(None) == stream(7) == stream("7") == tuple(draws[-2:]) != stream(8)


@pytest.mark.parametrize("seed", [7.5, 7.0, True, np.True_, "", "seven", "1e3", [1], b"7"])
def test_other_seeds_are_refused(seed):
    with pytest.raises(ReproError, match=r"not an integer\. Use a whole number"):
        dist_repro.init(seed)


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ({"seed": 1 << 5000}, {}, "at most 1024"),
        ({}, {"DIST_REPRO_SEED": ""}, "DIST_REPRO_SEED is ''"),
        ({"threads": 0}, {}, "threads=0"),
        ({"timeout": -1}, {}, "timeout=-1"),
        ({"backend": "smoke"}, {}, "Pass one of 'auto'"),
        ({"deterministic": "no"}, {}, "True, False or 'warn'"),
        ({}, {"OMP_NUM_THREADS": "many"}, "OMP_NUM_THREADS='many'"),
        ({}, {"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({}, {"WORLD_SIZE": "2"}, "RANK is not set"),
        ({}, {"WORLD_SIZE": "2", "RANK": "2"}, "RANK is 2"),
    ],
)
def test_bad_arguments_and_variables_are_named(monkeypatch, arguments, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ReproError, match=message):
        dist_repro.init(**arguments)


@pytest.mark.parametrize(
    "call",
    [
        dist_repro.current,
        dist_repro.gather_rng_state,
        lambda: dist_repro.restore_rng_state({}),
        lambda: dist_repro.derive_seed("a"),
        lambda: dist_repro.shared("a").__enter__(),
        lambda: dist_repro.worker_init(0),
        lambda: dist_repro.Run("unused", {}),
    ],
)
def test_calls_before_init_are_refused(call):
    with pytest.raises(ReproError, match=r"Call dist_repro\.init\(seed\)"):
        call()


def test_the_job_can_be_read_later():
    assert dist_repro.init(9) == dist_repro.current() == dist_repro.Job(9, 0, 1, 0, "single")


def test_a_fresh_seed_is_logged_where_it_will_be_seen(caplog):
    first = dist_repro.init().seed
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert str(first) in caplog.text
    assert dist_repro.init().seed != first


def test_threads_follow_the_argument_then_the_variable(monkeypatch):
    def blas_threads(**arguments):
        dist_repro.init(0, **arguments)
        return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert blas_threads(threads=3) == 3
    assert blas_threads() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert blas_threads() == 2
    assert blas_threads(threads=1) == 1


def test_importing_changes_nothing_and_imports_no_framework():
    python("""
        import os, random, sys
        import numpy as np
        def state(): return dict(os.environ), random.getstate(), np.random.get_state()[1].tolist(), sys.meta_path[:]
        before = state()
        import dist_repro
        assert state() == before
        dist_repro.init(1)
        dist_repro.environment()
        assert not {"torch", "tensorflow", "mpi4py", "horovod"} & set(sys.modules)
    """).finish()
