"""What a step is, and when saves happen."""

import random
import threading

import numpy as np
import pytest

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from tests.harness import files


@pytest.fixture(autouse=True)
def seeded():
    dist_repro.init(3)


def test_draws_between_steps_change_no_step(tmp_path):
    def draws(noisy):
        run, seen = Run(tmp_path, {}), []
        for _ in range(3):
            with run.step():
                seen.append((run.steps_done, random.random(), np.random.randn()))
            for _ in range(noisy):
                random.random(), np.random.randn()
        return seen

    assert draws(0) == draws(5)
    assert [step for step, *_ in draws(0)] == [0, 1, 2]
    assert len({value for _, *values in draws(0) for value in values}) == 6


def test_draws_between_steps_go_on_after_a_resume(tmp_path):
    def between():
        with dist_repro.shared("noise"):
            inner = random.random()
        return inner, random.random(), np.random.randn()

    run = Run(tmp_path, {})
    with run.step():
        between()
    run.save()
    expected = between()
    dist_repro.init(3)
    Run(tmp_path, {}).resume()
    assert between() == expected


def test_a_total_yields_the_steps_that_are_left(tmp_path):
    assert list(Run(tmp_path, {}, save_every=2).steps(3)) == [0, 1, 2]
    run = Run(tmp_path, {})
    run.resume()
    assert len(run.steps(np.int64(5))) == 3
    assert list(run.steps(5)) == [2, 3, 4]


def test_a_due_save_waits_for_the_end_of_accumulation(tmp_path):
    run = Run(tmp_path, {}, save_every=4, keep=None)
    for index in range(13):
        with run.step(save=index % 3 == 2):
            pass
    assert files.saved_steps(tmp_path) == [6, 9, 12]
    assert run.save().name == "extra-step-000000000013-1"
    for index in range(13, 15):
        with run.step(save=index % 3 == 2):
            pass
    with run.step():
        assert files.saved_steps(tmp_path) == [6, 9, 12, 15]


def test_a_half_done_step_is_never_saved(tmp_path):
    run = Run(tmp_path, {}, save_every=1)
    with pytest.raises(KeyError), run.step():
        raise KeyError
    assert run.steps_done == 0
    with pytest.raises(ReproError, match="interrupted by an exception"):
        run.save()

    run = Run(tmp_path, {}, save_every=1)
    with pytest.raises(ReproError, match="interrupted by an exception"):
        try:
            for _ in run.steps(3):
                raise KeyboardInterrupt
        finally:
            run.save()
    assert files.saved_steps(tmp_path) == []


def test_nor_after_the_exception_has_reached_a_notebook(tmp_path, monkeypatch):
    run = Run(tmp_path, {})
    with pytest.raises(KeyboardInterrupt) as caught:
        for _ in run.steps(3):
            raise KeyboardInterrupt
    monkeypatch.setattr("sys.last_value", caught.value, raising=False)
    with pytest.raises(ReproError, match="interrupted by an exception"):
        run.save()


def test_break_counts_the_step(tmp_path):
    run = Run(tmp_path, {})
    for step in run.steps(9):
        if step == 2:
            break
    assert run.save().name == "step-000000000003"


def test_a_save_inside_a_step_holds_the_whole_step(tmp_path):
    counters = {"seen": 0}
    run = Run(tmp_path, {"counters": counters})
    for _ in run.steps(1):
        run.save(tag="best")
        counters["seen"] += 1
    assert dist_repro.load(tmp_path, step=1, tag="best") == {"counters": {"seen": 1}}
    assert Run(tmp_path, {"counters": {}}).resume() == 1

    for _ in run.steps(2):
        run.save()
        break
    with pytest.warns(ReproWarning, match="not seen to finish"):
        assert Run(tmp_path, {"counters": {}}).resume() == 2


def test_steps_do_not_nest(tmp_path):
    run = Run(tmp_path, {})
    with pytest.raises(ReproError, match="not both"):
        for _ in run.steps(1):
            with run.step():
                pass


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"meters": {"loss": [1, threading.Lock()]}}, {}, r"state\['meters'\]\['loss'\]\[1\] is a _thread.lock"),
        ({"epoch": 3}, {}, r"state\['epoch'\] is a int.*in a dict"),
        ({"model": dict}, {}, "Pass an instance"),
        ([{}], {}, "map names to objects"),
        ({}, {"save_every": 0}, "save_every=0"),
        ({}, {"keep": 0}, "keep=0"),
        ({}, {"per_rank": ["model"]}, "per_rank"),
    ],
)
def test_a_bad_run_is_refused_at_the_start(tmp_path, state, options, message):
    with pytest.raises(ReproError, match=message):
        Run(tmp_path / "run", state, **options)
    assert not (tmp_path / "run").exists()
