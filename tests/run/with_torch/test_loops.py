"""Where a loop goes on after a stop, and what it is told where its intent cannot be known."""

import pickle
from contextlib import suppress
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils import data

import dist_repro
from dist_repro import ReproError, ReproWarning, Run
from dist_repro.torch import DataLoader
from tests.harness import files
from tests.torch.habits import endless, quiet_bar
from tests.torch.training import Stop


class Job:
    """It trains nothing, and lists what its steps were given."""

    def __init__(self, path, stop=None, **options):
        dist_repro.init(1)
        self.a, self.b = (DataLoader(range(size), shuffle=True, name=str(size)) for size in (7, 4))
        self.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.optimizer.step()
        self.seen, self.counts, self.stop = [], {"epoch": 0, "total": 0}, stop
        state = {name: getattr(self, name) for name in ("a", "b", "optimizer", "schedule", "seen", "counts")}
        self.run = Run(path, state, **options)
        self.run.resume()

    def use(self, item):
        """With `stop`, the job dies in that step, as of SIGKILL."""
        if self.run.steps_done == self.stop:
            raise Stop
        self.seen.append(repr(item))


def played(script, path, stop=None, **options):
    job = Job(path, stop, **{"save_every": 1, **options})
    with suppress(Stop):
        script(job)
    return job.seen


WRAPPED = {
    "enumerate": lambda a, b: enumerate(a, 1),
    "islice": lambda a, b: islice(a, 5),
    "islice with a stride": lambda a, b: islice(a, 1, 6, 2),
    "islice of enumerate": lambda a, b: islice(enumerate(a), 4),
    "zip with a range": lambda a, b: zip(range(4), a),
    "zip with a list last": lambda a, b: zip(a, list("wxyz")),
    "chain": lambda a, b: enumerate(chain(a, b)),
    "chain of slices": lambda a, b: chain(islice(a, 3), islice(b, 2)),
    "chain with a list": lambda a, b: chain(["first"], a, ["last"]),
    "tqdm": lambda a, b: enumerate(quiet_bar(zip(a, b))),
    "an iterator": lambda a, b: enumerate(iter(a)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_loader_goes_on_from_every_step(tmp_path, name):
    def script(job):
        for epoch in range(job.a.epoch, 2):
            for item in job.run.steps(WRAPPED[name](job.a, job.b)):
                job.use((epoch, item))
            job.seen.append("end")

    straight = played(script, tmp_path / "straight")
    for stop in range(1, len(straight) - 2):
        played(script, tmp_path / "often", stop)
    assert played(script, tmp_path / "often") == straight


FLAT = {
    "range": lambda job: range(3, 30, 3),
    "list": lambda job: list("abcdefghi"),
    "array": lambda job: np.arange(18.0).reshape(9, 2),
    "tensor": lambda job: torch.arange(9),
    "trange": lambda job: quiet_bar(range(9)),
    "enumerate": lambda job: enumerate("a b c d e f g h i".split()),  # noqa: SIM905
    "zip with a generator": lambda job: zip(range(9), endless(job.a)),
    "islice of a generator": lambda job: islice(endless(job.a), 9),
    "a range that the script moves on": lambda job: range(job.run.steps_done, 9),
    "a list that the script moves on": lambda job: [0] * (9 - job.run.steps_done),
    "a count that the script moves on": lambda job: enumerate(range(job.run.steps_done, 9), job.run.steps_done),
    "a slice that the script moves on": lambda job: islice(endless(job.a), 9 - job.run.steps_done),
}


@pytest.mark.parametrize("name", FLAT)
def test_a_loop_without_epochs_goes_on_from_every_step(tmp_path, name):
    def script(job):
        for item in job.run.steps(FLAT[name](job)):
            job.use(item)

    straight = played(script, tmp_path / "straight")
    for stop in range(1, 9):
        played(script, tmp_path / "often", stop)
    assert played(script, tmp_path / "often") == straight and len(straight) == 9


@pytest.mark.parametrize("spelling", ["from steps_done", "kept in state"])
def test_epochs_over_a_list_go_on_from_every_step(tmp_path, spelling):
    def script(job):
        first = job.run.steps_done // 3 if spelling == "from steps_done" else job.counts["epoch"]
        for job.counts["epoch"] in range(first, 3):
            for item in job.run.steps(["a", "b", "c"]):
                job.use((job.counts["epoch"], item))

    for stop in range(1, 9):
        played(script, tmp_path / "often", stop)
    assert played(script, tmp_path / "often") == played(script, tmp_path / "straight")


def test_a_finished_loop_stays_finished_and_a_longer_one_goes_on(tmp_path):
    def script(total):
        def loop(job):
            for item in job.run.steps(range(total)):
                job.use(item)

        return loop

    assert played(script(3), tmp_path) == played(script(3), tmp_path) == ["0", "1", "2"]
    assert played(script(4), tmp_path) == ["0", "1", "2", "3"]


def epochs(job, after=lambda: None):
    for _ in range(job.a.epoch, 3):
        for batch in job.run.steps(job.a):
            job.use(batch)
        after()


def test_evaluating_on_the_training_loader_changes_nothing(tmp_path):
    def script(job):
        list(job.a)
        epochs(job, lambda: list(job.a))

    played(script, tmp_path / "a", 10)
    assert played(script, tmp_path / "a") == played(epochs, tmp_path / "b")


def test_an_exception_between_steps_moves_nothing(tmp_path):
    def script(job):
        try:
            for batch in job.a:
                if job.run.steps_done == 3:
                    raise Stop
                with job.run.step():
                    job.use(batch)
        finally:
            job.run.save()

    played(script, tmp_path / "a", save_every=None)
    assert played(epochs, tmp_path / "a") == played(epochs, tmp_path / "b")


def limited(job):
    for _ in range(job.a.epoch, 4):
        for count, batch in enumerate(job.run.steps(job.a)):
            job.use(batch)
            if count == 3:
                break


def accumulating(job, flush=False):
    for _ in range(job.a.epoch, 3):
        for count, batch in enumerate(job.run.steps(job.a), 1):
            job.use(batch)
            if count % 3 == 0 or (flush and count == 7):
                job.optimizer.step()


def from_zero(job):
    for _epoch in range(3):
        for batch in job.run.steps(job.a):
            job.use(batch)


def steps_from_zero(job, reads=False):
    batches = endless(job.a)
    for _step in range(12):
        batch = next(batches) if reads else None
        with job.run.step():
            job.use(batch)


def counting_for_a_log(job):
    shown = 0
    for _epoch in range(job.a.epoch, 3):
        for batch in job.a:
            with job.run.step():
                job.use(batch)
            shown += 1


def resetting_first(job):
    for _ in range(job.a.epoch, 3):
        job.counts["total"] = 0
        for batch in job.run.steps(job.a):
            job.use(batch)
            job.counts["total"] += 1


def in_turn(job):
    for _ in range(job.a.epoch, 3):
        for loader in job.a, job.b:
            for batch in job.run.steps(loader):
                job.use(batch)


def scheduler_after_the_step(job):
    for batch in job.a:
        with job.run.step():
            job.use(batch)
        job.schedule.step()


def scheduler_first(job):
    for _ in range(job.a.epoch, 3):
        job.schedule.step()
        for batch in job.run.steps(job.a):
            job.use(batch)


def in_turn_with_epochs(job):
    for _ in job.run.epochs(3):
        for loader in job.a, job.b, job.a:
            for batch in job.run.steps(loader):
                job.use(batch)


@pytest.mark.parametrize(
    ("script", "stops"),
    [
        (limited, [2, 6]),
        (accumulating, [1, 3, 7, 11]),
        (lambda job: accumulating(job, flush=True), [10]),
        (from_zero, [4]),
        (counting_for_a_log, [3, 9]),
        (resetting_first, [7, 9]),
        (in_turn, [9, 11, 20, 31]),
        (in_turn_with_epochs, [3, 9, 11, 14, 18, 30, 50]),
        (scheduler_after_the_step, [1]),
        (scheduler_first, [7, 10]),
    ],
)
def test_a_loop_finds_its_way_back_with_no_step_to_repeat(tmp_path, script, stops):
    def result(path, stop=None):
        job = Job(path, stop, save_every=1)
        with suppress(Stop):
            script(job)
        return job.seen, job.counts, job.schedule.last_epoch

    straight = result(tmp_path / "straight")
    for stop in stops:
        result(tmp_path / str(stop), stop)
        assert result(tmp_path / str(stop)) == straight


@pytest.mark.parametrize(
    ("script", "stop", "message"),
    [
        (from_zero, 9, r"`_epoch` in from_zero\(\) is 0, and was at 1 .* `for _epoch in run.epochs\(total\):`"),
        (steps_from_zero, 1, r"`_step` in steps_from_zero\(\) is 0, and was at 1 .* run.steps\(\) a total"),
        (lambda job: steps_from_zero(job, reads=True), 9, "is 0, and was at 9"),
    ],
)
def test_a_loop_that_counts_from_0_again_is_stopped_at_every_launch(tmp_path, script, stop, message):
    played(script, tmp_path, stop)
    saved = files.contents(tmp_path / "checkpoints")
    for _ in range(2):
        with pytest.raises(ReproError, match=message):
            played(script, tmp_path)
    assert files.contents(tmp_path / "checkpoints") == saved


def test_break_and_then_save_stops_the_resume(tmp_path):
    job = Job(tmp_path)
    for _ in job.run.steps(job.a):
        if job.run.steps_done == 2:
            break
    job.run.save()
    job = Job(tmp_path)  # loading alone is no cause to stop
    with pytest.raises(ReproError, match=r"left loader '7' in epoch 0 after 3 batches.* run\.stop"):
        epochs(job)


def test_a_loader_that_starts_over_is_told(tmp_path):
    def rebuilt(*, set_epoch):
        run = Job(tmp_path / str(set_epoch)).run
        for epoch in range(2):
            loader = DataLoader(range(9), shuffle=True)
            loader.set_epoch(epoch * set_epoch)
            list(run.steps(loader))

    rebuilt(set_epoch=True)
    with pytest.warns(ReproWarning, match="has been built again"):
        rebuilt(set_epoch=False)
    job = Job(tmp_path)
    with pytest.warns(ReproWarning, match="same batch every time"):
        for _ in range(3):
            next(iter(job.a))
            with job.run.step():
                pass


def test_a_stock_loader_is_seen_inside_wrappers(tmp_path):
    with pytest.warns(ReproWarning, match="stock DataLoader"):
        Job(tmp_path).run.steps(enumerate(quiet_bar(data.DataLoader(range(3)))))


def test_close_makes_the_save_that_is_due_and_frees_the_directory(tmp_path, launch):
    def resumes_at():
        return Job(tmp_path).run.steps_done

    job = Job(tmp_path, save_every=7)
    with job.run:
        epochs(job, job.schedule.step)
        assert files.saved_steps(tmp_path) == [7, 14] and "in use" in launch(1, resumes_at)[0].error
    assert launch(1, resumes_at)[0].value == 21 and dist_repro.load(tmp_path)["schedule"]["last_epoch"] == 3
    job.run.close()
    with pytest.raises(ReproError, match="has been closed"):
        job.run.save()


@pytest.mark.parametrize("size", [1, 3])
def test_without_close_it_is_made_as_the_process_ends(tmp_path, launch, size):
    def script():
        dist_repro.init(1)
        loader = DataLoader(range(2 * size))
        run = Run(tmp_path, {"loader": loader}, save_every=2)
        for _ in range(2):
            list(run.steps(loader))

    assert all(leg.status == 0 and not leg.warnings for leg in launch(size, script))
    assert files.saved_steps(tmp_path) == [2, 4]


def test_a_pickled_loader_goes_on_as_the_original_does(tmp_path):
    job = Job(tmp_path, save_every=7)
    list(job.run.steps(job.a))  # a save now waits for the next step
    for loader in job.a, job.b:
        assert repr(list(pickle.loads(pickle.dumps(loader)))) == repr(list(loader))
    job.run.close()
