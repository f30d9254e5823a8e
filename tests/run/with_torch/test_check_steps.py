"""A preemption takes steps after its save, for the resume to repeat."""

import multiprocessing
import signal
import sys
import threading
import time

import pytest
import torch

import dist_repro
from dist_repro import ReproError
from dist_repro.run import check_steps
from tests.harness import files
from tests.torch.training import Job, bits, network


def preempted(job, step, each_step=lambda step: None):
    """The steps whose bodies ran."""
    taken = []

    def at(point, number):
        if point == "step":
            taken.append(number)
            each_step(number)
            if number == step:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="75"):
        job.train(at)
    return taken


@pytest.mark.parametrize(
    ("options", "signalled", "saved", "last_taken"),
    [
        ({}, 5, 6, 7),
        ({"save_every": 1, "keep": 1, "background": True}, 5, 6, 7),
        ({"check_steps": 0}, 5, 6, 5),
        ({"trace": False}, 5, 6, 5),
        ({"check_steps": 99}, 5, 6, 9),  # never past the end of a pass
        ({}, 4, 5, 6),  # after a pass's last batch, the save comes as the next step begins
    ],
)
def test_they_are_taken_and_undone(tmp_path, options, signalled, saved, last_taken):
    job = Job(tmp_path / "a", exempt=["taken"], **options)
    assert preempted(job, signalled)[-1] == last_taken
    assert job.run.steps_done == saved and files.saved_steps(tmp_path / "a") == [saved]
    assert bits(job.state) == bits(dist_repro.load(tmp_path / "a"))
    assert Job(tmp_path / "a").train() == Job(tmp_path / "b").train()


def test_a_script_that_catches_the_exit_can_save_and_go_on(tmp_path):
    job = Job(tmp_path / "a")
    preempted(job, 6)
    job.run.save()
    assert job.train() == Job(tmp_path / "b").train()


@pytest.mark.parametrize(("limit", "last_taken"), [(30, 2), (0.02, 1)])
def test_slow_steps_get_one_unless_even_that_is_too_long(tmp_path, monkeypatch, limit, last_taken):
    monkeypatch.setattr(check_steps, "BUDGET", 0.01)
    monkeypatch.setattr(check_steps, "LIMIT", limit)
    assert preempted(Job(tmp_path, exempt=["taken"]), 1, lambda step: time.sleep(0.02))[-1] == last_taken


def test_their_changes_to_variables_are_undone(tmp_path):
    assert preempted(Job(tmp_path), 1) == [0, 1]


def test_a_mismatch_names_what_differed_and_the_suspects(tmp_path):
    def build():
        job = Job(tmp_path)
        job.model.register_forward_hook(lambda model, x, y: y * (1 + hasattr(model, "file")))
        return job

    job = build()
    preempted(job, 1, lambda step: setattr(job.model, "file", sys.stdout))
    with pytest.raises(ReproError, match=r"Step 2 differs .* gradients.* Suspects: state\['model'\].file changed"):
        build().train()


def test_an_attribute_that_they_delete_is_put_back(tmp_path):
    def net():
        model = network()
        model.warm = True
        return model

    job = Job(tmp_path, net=net, exempt="taken")
    assert preempted(job, 1, lambda step: step == 2 and delattr(job.model, "warm"))[-1] > 2 and job.model.warm


@pytest.mark.slow
def test_stop_on_one_ranks_thread_stops_all(launch, tmp_path):
    def script(path, stop=False):
        torch.distributed.init_process_group("gloo")
        job = Job(path)

        def at(point, step):
            if stop and (point, step, torch.distributed.get_rank()) == ("step", 1, 1):
                threading.Thread(target=job.run.stop).start()
            time.sleep(0.05 * stop)

        try:
            return job.train(at)
        except SystemExit as ending:
            return ending.code, job.run.steps_done, bits(job.state)

    stopped = [leg.value for leg in launch(3, script, tmp_path / "a", stop=True)]
    (saved,) = files.saved_steps(tmp_path / "a")
    for rank, (status, steps_done, state) in enumerate(stopped):
        loaded = bits(dist_repro.load(tmp_path / "a", rank=rank))
        assert (status, steps_done, state["optimizer"], state["loader"]) == (
            75,
            saved,
            *map(loaded.get, ["optimizer", "loader"]),
        )
    assert launch(3, script, tmp_path / "a") == launch(3, script, tmp_path / "b")


def test_a_script_that_ends_inside_them_still_exits_with_75(launch, tmp_path):
    def script():
        job = Job(tmp_path)
        for x, y in job.loader:
            with job.run.step():
                job.update(x, y)
                job.run.stop()
            if job.run.steps_done == 2:
                break

    assert launch(1, script)[0].status == 75 and files.saved_steps(tmp_path) == [1]


@pytest.mark.parametrize("count", [-1, 1.5, "two", None])
def test_a_bad_count(tmp_path, count):
    with pytest.raises(ReproError, match="check_steps"):
        Job(tmp_path, check_steps=count)


def test_a_stock_worker_that_dies_of_the_signal_while_we_handle_it_does_not_stop_the_save(launch, tmp_path):
    def script():
        job = Job(tmp_path)
        idle = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
        list(idle)
        (worker,) = multiprocessing.active_children()
        start = threading.Thread.start

        def start_slowly(thread):
            """As the handler starts its thread on a busy machine."""
            threading.Thread.start = start
            worker.kill()
            time.sleep(0.3)
            start(thread)

        def at(point, step):
            if (point, step) == ("step", 1):
                threading.Thread.start = start_slowly
                signal.raise_signal(signal.SIGTERM)

        job.train(at)

    assert launch(1, script)[0].status == 75 and files.saved_steps(tmp_path) == [2]
