"""Code outside the steps that a resume runs again, or could skip, where no step is left to repeat."""

import pickle
import re
import time
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
from torch import nn

import dist_repro
from dist_repro import ReproError, Run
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


def is_exact(path, stop, loop, train=Job.train, **habits):
    """Whether a resume in that step is."""
    straight = train(Job(path / "straight", save_every=None), None, loop, **habits)
    train(Job(path / "stopped", save_every=stop), stop, loop, **habits)
    return train(Job(path / "stopped", save_every=None), None, loop, **habits) == straight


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


CHANGES = {
    "a rate": halve_rate,
    "a rate, once": once(halve_rate),
    "a scheduler": lambda job, epoch: job.schedule.step(),
    "an attribute": cool,
    "a layer's": lambda job, epoch: setattr(job.model.dropout, "p", job.model.dropout.p + 0.1),
    "a dataset's": lambda job, epoch: setattr(job.data, "level", job.data.level + 1),
    "a counter": lambda job, epoch: job.counts.update(level=job.counts["level"] + 1),
    "an array": lambda job, epoch: job.weights.__imul__(0.5),
    "a draw": lambda job, epoch: job.rng.random(),
    "shrunk weights": lambda job, epoch: job.model.first.weight.data.mul_(0.9),
    "a new head": once(lambda job, epoch: job.model.last.reset_parameters()),
    "a copy": lambda job, epoch: job.teacher.load_state_dict(job.model.state_dict()),
    "cleared moments": lambda job, epoch: job.optimizer.state.clear(),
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
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_at_the_top_of_an_epoch_is_made_once(tmp_path, name, loop):
    for stop in 4, 6:  # as an epoch begins, and in its middle
        assert is_exact(tmp_path / str(stop), stop, loop, top=CHANGES[name])


def test_without_the_undoing_it_is_made_twice(tmp_path, monkeypatch):
    monkeypatch.setattr("dist_repro.state.undoing.Undo.apply", lambda self, call: [])
    assert not is_exact(tmp_path, 6, "steps", top=CHANGES["shrunk weights"])


@pytest.mark.slow
@in_both_loops
@pytest.mark.parametrize("habit", [new_layer, new_transforms])
def test_a_layer_or_a_transform_that_an_earlier_epoch_has_replaced_is_built(tmp_path, habit, loop):
    assert all(is_exact(tmp_path / str(stop), stop, loop, top=once(habit)) for stop in (6, 9))


@in_both_loops
def test_a_closure_that_an_earlier_epoch_has_made_stops_the_resume(tmp_path, loop):
    with pytest.raises(ReproError, match=re.escape("<lambda> into state['model'].squash, but")):
        is_exact(tmp_path / "later", 9, loop, top=once(new_function))
    assert is_exact(tmp_path / "same", 6, loop, top=once(new_function))


@pytest.mark.parametrize("habit", [average, halve_rate, cool])
def test_a_change_after_the_block_is_not_skipped(tmp_path, habit):
    assert is_exact(tmp_path / "in an epoch", 5, "block", after=habit)
    assert is_exact(tmp_path / "at its end", 4, "block", after=habit)


@pytest.mark.slow
@in_both_loops
@pytest.mark.parametrize("name", SOUND)
def test_code_that_may_run_twice_is_exact_and_quiet(tmp_path, name, loop):
    for stop in 4, 5, 9:
        assert is_exact(tmp_path / str(stop), stop, loop, **SOUND[name])


@in_both_loops
def test_a_save_right_after_the_resume_changes_nothing(tmp_path, loop):
    def train(job, stop, loop, **habits):
        if job.run.steps_done:
            job.run.save()
        return job.train(stop, loop, **habits)

    assert is_exact(tmp_path, 6, loop, train, top=halve_rate)


@pytest.mark.parametrize("batches", [iter, endless, lambda loader: (batch for batch in loader)])
def test_a_loop_that_calls_next(tmp_path, batches):
    assert is_exact(tmp_path, 1, batches, Job.train_without_epochs, before=once(halve_rate))


def test_with_checkpoints_of_your_own_on_three_ranks(three, tmp_path):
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

    assert three.run(lambda: train(0.5, False) == train(0.5, True)) == [True] * 3
