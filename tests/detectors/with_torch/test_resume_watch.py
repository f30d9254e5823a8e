"""Code outside the steps that a resume runs again, or not at all, where no step is left to repeat."""

import pickle
import time
import warnings
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
from torch import nn

import dist_repro
from dist_repro import ReproWarning, Run
from dist_repro.detectors.readings import Readings
from dist_repro.torch import DataLoader
from tests.torch.habits import endless, quiet_bar
from tests.torch.training import Stop, bits


class Pipeline:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.level, self.reads, self.transform = 1, 0, Pipeline(torch.sin)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reads += 1
        return self.transform(torch.arange(4.0) + index * self.level)


class Net(nn.Module):
    dist_repro_exempt = ("shown",)

    def __init__(self):
        super().__init__()
        self.first, self.activation = nn.Linear(4, 8), nn.ReLU()
        self.dropout, self.last = nn.Dropout(0.1), nn.Linear(8, 1)
        self.temperature, self.squash, self.scorer, self.shown = 1.0, lambda x: x, None, 0.0

    def forward(self, x):
        return self.squash(self.last(self.dropout(self.activation(self.first(x)))) * self.temperature)


def nothing(job, epoch):
    pass


class Job:
    def __init__(self, path, **options):
        dist_repro.init(3)
        with dist_repro.shared("setup"):
            self.model, self.teacher = Net(), Net()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.loader, self.held_out = (DataLoader(Data(), batch_size=2, name=name) for name in "ab")
        self.counts, self.weights = {"level": 1, "launches": 0, "began": time.time()}, np.ones(1)
        self.rng = np.random.default_rng(0)
        names = ("model", "teacher", "optimizer", "schedule", "loader", "held_out", "counts", "weights", "rng")
        self.run = Run(path, {name: getattr(self, name) for name in names}, **options)
        self.run.resume()
        self.counts["launches"] += 1
        self.data, self.group = self.loader.dataset, self.optimizer.param_groups[0]

    def train(self, stop, loop, top=nothing, inside=nothing, before=nothing, after=nothing):
        """With `stop`, the job dies in that step, as of SIGKILL. The habits are called at their places in the loop."""
        with suppress(Stop):
            for epoch in range(self.loader.epoch, 3):
                top(self, epoch)
                for x in self.run.steps(self.loader) if loop == "steps" else quiet_bar(self.loader):
                    before(self, epoch)
                    with nullcontext() if loop == "steps" else self.run.step():
                        inside(self, epoch)
                        self.update(x, stop)
                    after(self, epoch)
        return bits([self.model, self.teacher])

    def update(self, x, stop):
        if self.run.steps_done == stop:
            raise Stop
        target = self.teacher(x).detach() * self.counts["level"] * self.weights[0] + self.rng.random()
        (self.model(x) - target).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train_without_epochs(self, stop, batches, before):
        batches = batches(self.loader)
        with suppress(Stop):
            for step in range(self.run.steps_done, 4):
                before(self, step)
                x = next(batches)
                with self.run.step():
                    self.update(x, stop)
        return bits([self.model])


def resumed(path, stop, loop, train=Job.train, **habits):
    """Whether a resume in that step is exact, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        straight = train(Job(path / "straight", save_every=None), None, loop, **habits)
        train(Job(path / "stopped", save_every=stop), stop, loop, **habits)
        exact = train(Job(path / "stopped", save_every=None), None, loop, **habits) == straight
    return exact, [str(one.message) for one in caught if one.category is ReproWarning]


def halve_rate(job, epoch):
    job.group["lr"] *= 0.5


def cool(job, epoch):
    job.model.temperature *= 0.9


def set_rate(job, epoch):
    job.group["lr"] = 0.01 / (1 + epoch)


def once(habit):
    return lambda job, epoch: epoch == 1 and habit(job, epoch)


def onwards(habit):
    return lambda job, epoch: epoch >= 1 and habit(job, epoch)


def average(job, epoch):
    with torch.no_grad():
        job.teacher.last.weight.lerp_(job.model.last.weight, 0.1)


def decay_late(job, epoch):
    job.group["lr"] = 0.01 / max(1, job.run.steps_done - 4)


def new_layer(job, epoch):
    job.model.activation = nn.Tanh()


def new_function(job, epoch):
    job.model.squash = lambda x: x / (1 + epoch)


def new_transforms(job, epoch):
    job.data.transform = Pipeline(torch.cos, torch.abs)


def evaluate(job, epoch):
    job.model.eval()
    job.model.scorer = job.model.scorer or nn.MSELoss().forward
    job.held_out.dataset.transform = lambda x: x + epoch
    with torch.no_grad():
        sum(job.model(x).sum() for x in job.held_out)
    job.model.train()


def start_timers(job, epoch):
    job.model.began, job.model.second, job.counts["began"] = time.perf_counter(), int(time.time()), time.time()


def show(job, epoch):
    job.model.shown += 0.5


WRONG = {
    "a rate": (halve_rate, "changed state['optimizer'].param_groups[0]['lr'] between"),
    "a rate, once": (once(halve_rate), "['lr']"),
    "a scheduler": (lambda job, epoch: job.schedule.step(), "changed state['schedule'] between"),
    "an attribute": (cool, "changed state['model'].temperature between"),
    "a layer's": (lambda job, epoch: setattr(job.model.dropout, "p", job.model.dropout.p + 0.1), ".dropout.p"),
    "a dataset's": (lambda job, epoch: setattr(job.data, "level", job.data.level + 1), ".dataset.level"),
    "a counter": (lambda job, epoch: job.counts.update(level=job.counts["level"] + 1), "['counts']['level'] between"),
    "an array": (lambda job, epoch: job.weights.__imul__(0.5), "changed state['weights'] between"),
    "a draw": (lambda job, epoch: job.rng.random(), "changed state['rng'] between"),
    "shrunk weights": (lambda job, epoch: job.model.first.weight.data.mul_(0.9), "changed state['model'] between"),
    "a new head": (once(lambda job, epoch: job.model.last.reset_parameters()), "changed state['model'] between"),
    "a copy": (lambda job, epoch: job.teacher.load_state_dict(job.model.state_dict()), "state['teacher']"),
    "cleared moments": (lambda job, epoch: job.optimizer.state.clear(), "changed state['optimizer'] between"),
}
REPLACED = {
    "a layer": (new_layer, "had replaced state['model'].activation,"),
    "a function": (new_function, "had replaced state['model'].squash,"),
    "transforms": (new_transforms, "had replaced state['loader'].dataset.transform.transforms,"),
}
SOUND = {
    "a rate from the epoch": {"top": set_rate},
    "a rate that each step sets again": {"top": set_rate, "inside": lambda job, _: set_rate(job, job.run.steps_done)},
    "a rate that steps change": {"inside": halve_rate},
    "a rate that begins to fall after the save": {"before": decay_late},
    "a rate that falls once, at the save": {"before": lambda job, _: job.run.steps_done == 5 and halve_rate(job, 0)},
    "an average before each step": {"before": lambda job, epoch: job.run.steps_done % 4 and average(job, epoch)},
    "a layer from then on": {"top": onwards(new_layer)},
    "transforms from then on": {"top": onwards(new_transforms)},
    "a function for each epoch": {"top": new_function},
    "a function for each step": {"top": new_function, "inside": new_function},
    "evaluation": {"top": evaluate},
    "a peek": {"top": lambda job, epoch: next(iter(job.loader))},
    "a copy of the loader": {"top": lambda job, epoch: pickle.dumps(job.loader)},
    "an exempt number for the log": {"top": show, "after": show},
    "timers": {"top": start_timers, "after": start_timers},
}
in_both_loops = pytest.mark.parametrize("loop", ["steps", "block"])


@pytest.mark.slow
@in_both_loops
@pytest.mark.parametrize("name", WRONG)
def test_a_change_that_is_made_twice_is_told_once(tmp_path, name, loop):
    habit, message = WRONG[name]
    for stop in 4, 6:  # as an epoch begins, and in its middle
        exact, told = resumed(tmp_path / str(stop), stop, loop, top=habit)
        if name in ("a copy", "cleared moments") and stop == 4:  # twice in a row, they do no harm
            assert exact and not told
        else:
            assert not exact and len(told) == 1 and message in told[0]


@pytest.mark.slow
@in_both_loops
@pytest.mark.parametrize("name", REPLACED)
def test_code_that_was_replaced_in_an_earlier_epoch_is_told_once(tmp_path, name, loop):
    habit, message = REPLACED[name]
    exact, told = resumed(tmp_path / "later", 9, loop, top=once(habit))
    assert not exact and len(told) == 1 and message in told[0]
    assert resumed(tmp_path / "same", 6, loop, top=once(habit)) == (True, [])


@pytest.mark.parametrize(
    ("habit", "message"), [(average, "state['teacher'] after"), (halve_rate, "['lr'] after"), (cool, ".temperature")]
)
def test_a_change_after_the_block_is_told_once(tmp_path, habit, message):
    exact, told = resumed(tmp_path / "block", 5, "block", after=habit)
    assert not exact and len(told) == 1 and message in told[0]
    assert resumed(tmp_path / "steps", 5, "steps", after=habit) == (True, [])
    assert resumed(tmp_path / "at an epoch's end", 4, "block", after=habit) == (True, [])


@pytest.mark.slow
@pytest.mark.parametrize("place", ["top", "after"])
def test_the_warning_of_a_plain_attribute_allows_that_it_is_for_the_log_and_its_advice_works(
    tmp_path, monkeypatch, place
):
    def count(job, epoch):
        job.model.reports = getattr(job.model, "reports", 0) + 1

    exact, (told,) = resumed(tmp_path / "told", 5, "block", **{place: count})
    assert exact and "If training reads that" in told and told.endswith("dist_repro_exempt = ('reports',).")
    monkeypatch.setattr(Net, "dist_repro_exempt", ("reports",))
    assert resumed(tmp_path / "exempt", 5, "block", **{place: count}) == (True, [])
    for habit in halve_rate, average:
        exact, (told,) = resumed(tmp_path / habit.__name__, 5, "block", **{place: habit})
        assert not exact and "So the resume is not exact" in told and "exempt" not in told


@pytest.mark.slow
@in_both_loops
@pytest.mark.parametrize("name", SOUND)
def test_code_that_may_run_twice_is_exact_and_quiet(tmp_path, name, loop):
    for stop in 4, 5, 9:
        assert resumed(tmp_path / str(stop), stop, loop, **SOUND[name]) == (True, [])


@in_both_loops
def test_a_save_right_after_the_resume_hides_nothing(tmp_path, loop):
    def train(job, stop, loop, **habits):
        if job.run.steps_done:
            job.run.save()
        return job.train(stop, loop, **habits)

    exact, told = resumed(tmp_path / "wrong", 6, loop, train, top=halve_rate)
    assert not exact and len(told) == 1 and "['lr'] between" in told[0]
    assert resumed(tmp_path / "sound", 6, loop, train, top=set_rate) == (True, [])


@pytest.mark.parametrize(("stop", "reads"), [(5, True), (6, False)])
def test_the_state_is_read_only_if_no_step_is_repeated(tmp_path, monkeypatch, stop, reads):
    Job(tmp_path, save_every=5).train(stop, "block")
    take, taken = Readings.take, []
    monkeypatch.setattr(Readings, "take", lambda self, names: taken.append(names) or take(self, names))
    Job(tmp_path, save_every=None).train(None, "block")
    assert bool(taken) == reads


@pytest.mark.parametrize("batches", [iter, endless, lambda loader: (batch for batch in loader)])
def test_code_before_next_is_not_taken_for_the_top_of_an_epoch(tmp_path, batches):
    assert resumed(tmp_path, 1, batches, Job.train_without_epochs, before=once(halve_rate)) == (True, [])


def test_with_checkpoints_of_your_own_rank_0_of_three_is_told(three, tmp_path):
    def train(factor, load):
        dist_repro.init(3)
        with dist_repro.shared("setup"):
            model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
            loader = DataLoader(torch.rand(24, 4), batch_size=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        parts = {"model": model, "optimizer": optimizer}
        parts["run"] = run = Run(None, {**parts, "loader": loader})
        file = tmp_path / f"{factor} {torch.distributed.get_rank()}.pt"
        for name, saved in torch.load(file).items() if load else ():
            parts[name].load_state_dict(saved)
        for _ in range(loader.epoch, 2):
            optimizer.param_groups[0]["lr"] *= factor
            for x in run.steps(loader):
                model(x).sin().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                if run.steps_done == 1:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        return bits([model])

    def script(factor):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return train(factor, False) == train(factor, True), ["['lr'] between" in str(w.message) for w in caught]

    assert three.run(lambda: script(1.0)) == [(True, [])] * 3
    assert three.run(lambda: script(0.5)) == [(False, [True]), (False, []), (False, [])]
