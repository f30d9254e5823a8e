"""What all runs have from their one core, whatever holds their checkpoints."""

import gc
import logging
import weakref

import pytest

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.run.run import core_of
from tests.harness import numpy_job


@pytest.fixture(params=["a directory", "no directory"])
def path(request, tmp_path):
    return tmp_path if request.param == "a directory" else None


def test_a_dropped_run_is_freed_without_the_garbage_collector(path):
    numpy_job.train(*numpy_job.new_run(path), 1)  # a first run imports modules, and that leaves cycles of frames
    gc.disable()
    try:
        run, state = numpy_job.new_run(path)
        numpy_job.train(run, state, 3)
        core, weights = weakref.ref(core_of(run)), weakref.ref(state["weights"])
        del run, state
        assert core() is None and weights() is None
    finally:
        gc.enable()


def test_a_loop_keeps_its_run_alive(path):
    dist_repro.init(1)
    assert list(Run(path, {}).steps(3)) == [0, 1, 2]


def test_a_new_seed_stops_a_run(path):
    run, state = numpy_job.new_run(path)
    numpy_job.train(run, state, 1)
    dist_repro.init(1)
    numpy_job.train(run, state, 2)
    dist_repro.init(2)
    with pytest.raises(ReproError, match="has changed the seed"):
        numpy_job.train(run, state, 3)


def test_a_closed_run_takes_no_step(path):
    run, state = numpy_job.new_run(path)
    run.close()
    with pytest.raises(ReproError, match="has been closed"):
        numpy_job.train(run, state, 1)


def test_a_correct_script_is_told_nothing(tmp_path, caplog):
    """Not of a lease, of a checkpoint that was passed over, or of NaN. An unexpected warning fails any test."""
    for start, total in (0, 5), (5, 9), (9, 9):
        run, state = numpy_job.new_run(tmp_path, save_every=2)
        with run:
            assert run.resume() == start
            numpy_job.train(run, state, total, lambda step, run=run: step == 6 and run.save())
            run.save(tag="best")
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
