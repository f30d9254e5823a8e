"""Datasets, loaders and Python's own objects outside `state`. Each loop is resumed without a step to repeat."""

import functools
import multiprocessing
import operator
import random
import shutil
import statistics
import time
import types
from contextlib import nullcontext

import pytest
import torch
from torch.utils import data

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.torch import DataLoader
from tests.torch.training import Stop

X = torch.arange(16.0).sin().reshape(8, 2)


def in_a_variable(path, make, change, use):
    seen, value = [], make()
    with Run(path, {"seen": seen}, save_every=1, keep=9, trace=False) as run:
        run.resume()
        for step in run.steps(6):
            seen.append(torch.as_tensor(use(value)).tolist())
            value = change(value, step)
    return seen


def in_an_attribute(path, make, change, use):
    seen, owner = [], torch.nn.Linear(1, 1)
    owner.value = make()
    with Run(path, {"seen": seen, "owner": owner}, save_every=1, keep=9, trace=False) as run:
        run.resume()
        for step in run.steps(6):
            seen.append(torch.as_tensor(use(owner.value)).tolist())
            owner.value = change(owner.value, step)
    return seen


def launch(train, path, *case):
    dist_repro.init(1)
    return train(path, *case)


def go_back(path, step=4):
    for later in (one for one in path.glob("checkpoints/step-*") if int(one.name[5:17]) > step):
        shutil.rmtree(later)


def in_place(change):
    return lambda value, step: [change(value, step), value][1]


def first_of(items):
    return next(iter(items))


def count_up(shared, _):
    shared.value += 1


class Counting(data.Dataset):
    """What it keeps as it is read is no part of how it was built, and could not be stored."""

    def __init__(self):
        self.cache, self.reads = {}, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.reads += 1
        return self.cache.setdefault(index, operator.itemgetter(index))(X)


class Noisy(data.Dataset):
    """It loads its rows when it is first read."""

    def __init__(self):
        self.noise, self.rows, self.is_loaded = random.Random(1), None, False

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if not self.is_loaded:
            self.rows, self.is_loaded = X.clone(), True
        return self.rows[index] + self.noise.random()


def same(value, _):
    return value


def whole(loader):
    return torch.cat(list(loader))


COMING_BACK = {
    "a loader's generator": (lambda: data.DataLoader(X, 4, True, generator=torch.Generator()), same, whole),
    "a stock loader's noise": (lambda: data.DataLoader(Noisy(), 2), same, whole),
    "our loader's noise": (lambda: DataLoader(Noisy(), 2), same, whole),
    "our loader's epoch": (lambda: DataLoader(X, 4, True), same, whole),
    "labelled rows": (lambda: data.Subset(X, [0]), in_place(lambda subset, step: subset.indices.append(step)), len),
    "corrected labels": (
        lambda: data.TensorDataset(X.clone()),
        in_place(lambda dataset, _: dataset.tensors[0].add_(1)),
        lambda dataset: dataset[0][0],
    ),
    "a sampler": (lambda: data.SubsetRandomSampler([0]), lambda _, step: data.SubsetRandomSampler([step, 7]), list),
    "a loader built alike": (lambda: data.DataLoader(X, 2), lambda *_: data.DataLoader(X, 2), first_of),
    "a reading loader": (lambda: data.DataLoader(Counting()), lambda old, _: data.DataLoader(old.dataset), first_of),
    "torch's named tuple": (lambda: X.max(0), lambda best, _: (X + best.values).max(0), lambda best: best.values),
    "Python's named tuple": (lambda: time.gmtime(0), lambda _, step: time.gmtime(step), lambda moment: moment.tm_sec),
    "a generator in place of None": (
        lambda: None,
        lambda made, _: made or torch.Generator(),
        lambda made: torch.rand(2, generator=made),
    ),
    "a distribution": (statistics.NormalDist, lambda normal, _: normal + 1, lambda normal: normal.mean),
}
SHARED = {
    "a shared number": (lambda: multiprocessing.Value("i"), in_place(count_up), lambda shared: shared.value),
    "one without a lock": (lambda: multiprocessing.RawValue("d"), in_place(count_up), lambda shared: shared.value),
    "a new shared array": (
        lambda: multiprocessing.Array("d", 2),
        lambda _, step: multiprocessing.Array("d", [step, 2]),
        lambda shared: shared[:],
    ),
}
BOTH = pytest.mark.parametrize("train", [in_a_variable, in_an_attribute])


@BOTH
@pytest.mark.parametrize("name", COMING_BACK)
def test_it_comes_back(tmp_path, train, name):
    straight = launch(train, tmp_path, *COMING_BACK[name])
    go_back(tmp_path)
    assert launch(train, tmp_path, *COMING_BACK[name]) == straight


@pytest.mark.parametrize("name", SHARED)
def test_shared_memory_comes_back_in_state(tmp_path, name):
    straight = launch(in_an_attribute, tmp_path, *SHARED[name])
    go_back(tmp_path)
    assert launch(in_an_attribute, tmp_path, *SHARED[name]) == straight


def test_in_a_variable_it_is_the_launchs(tmp_path):
    assert launch(in_a_variable, tmp_path, *SHARED["a shared number"]) == [0, 1, 2, 3, 4, 5]
    go_back(tmp_path)
    assert launch(in_a_variable, tmp_path, *SHARED["a shared number"]) == [0, 1, 2, 3, 0, 1]


BEHIND_A_VARIABLE = {
    "a count beside a cache": (Counting, same, lambda dataset: dataset[dataset.reads % 4]),
    "a stock loader's rows": (lambda: data.DataLoader(X.clone()), in_place(lambda one, _: one.dataset.add_(1)), whole),
}


@pytest.mark.parametrize("name", BEHIND_A_VARIABLE)
def test_a_dataset_comes_back_without_its_cache(tmp_path, name):
    straight = launch(in_a_variable, tmp_path, *BEHIND_A_VARIABLE[name])
    go_back(tmp_path, 3)
    assert launch(in_a_variable, tmp_path, *BEHIND_A_VARIABLE[name]) == straight


def at_step_1(make):
    return lambda old, step: make() if step == 1 else old


def product(context):
    with context:
        return (X @ X.T).float()


STOPPING = {
    "a stock loader": (lambda: data.DataLoader(X), at_step_1(lambda: data.DataLoader(X, 2)), first_of),
    "our loader": (lambda: DataLoader(X), at_step_1(lambda: DataLoader(X + 1)), first_of),
    "autocast": (nullcontext, at_step_1(lambda: torch.autocast("cpu")), product),
}
DATASETS = {
    "other rows": (lambda: data.TensorDataset(X), at_step_1(lambda: data.TensorDataset(X + 1)), lambda one: one[0][0]),
    "a subset": (lambda: data.Subset(X, [0]), at_step_1(lambda: data.Subset(X, [1])), lambda one: one[0]),
}


@pytest.mark.parametrize(
    ("train", "name"),
    [*((in_a_variable, name) for name in {**STOPPING, **DATASETS}), *((in_an_attribute, name) for name in STOPPING)],
)
def test_a_replaced_one_stops_the_resume(tmp_path, monkeypatch, train, name):
    case = {**STOPPING, **DATASETS}[name]
    straight = launch(train, tmp_path, *case)
    go_back(tmp_path)
    with pytest.raises(ReproError, match=r"another \w+.* a checkpoint holds no code"):
        launch(train, tmp_path, *case)
    monkeypatch.setenv("DIST_REPRO_EXACT", "0")
    assert launch(train, tmp_path, *case) != straight


@BOTH
@pytest.mark.parametrize("make", [operator.itemgetter, lambda step: types.MappingProxyType({0: step})])
def test_one_of_pythons_that_cannot_be_stored_stops_the_first_launch(tmp_path, train, make):
    with pytest.raises(ReproError, match="cannot store"):
        launch(train, tmp_path, lambda: make(0), lambda _, step: make(step + 1), lambda _: 0)


def growing(path, is_due, make):
    """It saves at the end of each epoch, so a resume arrives before the top of the next has run."""
    seen, source = [], make(1)
    with Run(path, {"seen": seen}, keep=9, trace=False) as run:
        run.resume()
        for epoch in run.epochs(4):
            if is_due(epoch):
                source = make(epoch + 1)
            for _ in run.steps(range(2)):
                seen.append(len(source() if callable(source) else first_of(source)))
            run.save()
    return seen


def doubling(path):
    seen, loader = [], data.DataLoader(X)
    with Run(path, {"seen": seen}, keep=9, trace=False) as run:
        run.resume()
        for _ in run.epochs(3):
            loader = data.DataLoader(X, 2 * loader.batch_size)
            for _ in run.steps(range(2)):
                seen.append(len(loader))
            run.save()


MAKERS = [lambda size: data.DataLoader(X, size), lambda size: (lambda: [size] * size) if size > 1 else lambda: [0]]


@pytest.mark.parametrize("make", MAKERS)
def test_the_top_of_the_loop_may_make_it_again(tmp_path, make):
    straight = launch(growing, tmp_path / "each", lambda epoch: epoch >= 1, make)
    go_back(tmp_path / "each")
    assert launch(growing, tmp_path / "each", lambda epoch: epoch >= 1, make) == straight
    launch(growing, tmp_path / "once", lambda epoch: epoch == 1, make)
    go_back(tmp_path / "once")
    with pytest.raises(ReproError, match="if epoch >= 3"):
        launch(growing, tmp_path / "once", lambda epoch: epoch == 1, make)


@pytest.mark.parametrize("is_attribute", [False, True])
def test_repeated_steps_do_not_vouch_for_a_loader_that_only_an_evaluation_reads(tmp_path, is_attribute):
    def train(path, last):
        seen, owner, held_out = [], torch.nn.Linear(1, 1), data.DataLoader(X)
        owner.held_out = held_out
        run = Run(path, {"seen": seen, "owner": owner})
        run.resume()
        for epoch in run.epochs(3):
            if epoch == 1 and is_attribute:
                owner.held_out = data.DataLoader(X, 2)
            elif epoch == 1:
                held_out = data.DataLoader(X, 2)
            for _ in run.steps(range(3)):
                if run.steps_done == last:
                    raise Stop
                owner.weight.data += 1
            seen.append(len(held_out) + len(owner.held_out))
            run.save()

    with pytest.raises(Stop):
        launch(train, tmp_path, 8)
    with pytest.raises(ReproError, match="another DataLoader"):
        launch(train, tmp_path, None)


def test_one_that_is_made_from_the_one_before_stops_the_resume(tmp_path):
    launch(doubling, tmp_path)
    go_back(tmp_path)
    with pytest.raises(ReproError, match="another DataLoader"):
        launch(doubling, tmp_path)


def test_data_that_is_computed_from_the_model_after_the_resume_stops_it(tmp_path):
    def train(path):
        model = torch.nn.Linear(2, 1).requires_grad_(False)
        with Run(path, {"model": model}, save_every=1, keep=9, trace=False) as run:
            run.resume()
            labels = data.TensorDataset(model(X))
            for step in run.steps(6):
                model.bias += labels[step][0]

    launch(train, tmp_path)
    go_back(tmp_path)
    with pytest.raises(ReproError, match="labels was another TensorDataset"):
        launch(train, tmp_path)


def changing_after_an_epoch(path, change):
    model, loader, seen = torch.nn.Linear(2, 1), DataLoader(X, 4), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "seen": seen}
    with Run(path, state, save_every=1, keep=9, trace=False) as run:
        run.resume()
        for epoch in run.epochs(3):
            for batch in run.steps(loader):
                optimizer.zero_grad()
                (loss := model(batch).square().mean()).backward()
                optimizer.step()
                seen.append(loss.item())
            if epoch == 0:
                change(model, loader)
    return seen


def scaled(factor, samples):
    return factor * torch.stack(samples)


def test_a_new_collator_comes_back(tmp_path):
    def change(_, loader):
        loader.collate_fn = functools.partial(scaled, 2)

    straight = launch(changing_after_an_epoch, tmp_path, change)
    go_back(tmp_path)
    assert launch(changing_after_an_epoch, tmp_path, change) == straight


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model, loader: setattr(loader, "collate_fn", lambda rows: scaled(model.in_features, rows)), "collate"),
        (lambda model, _: setattr(model, "bias", torch.nn.Parameter(torch.ones(1))), "no longer trained model.bias"),
    ],
)
def test_a_closure_for_a_collator_or_a_new_parameter_stops_the_resume(tmp_path, monkeypatch, change, cause):
    straight = launch(changing_after_an_epoch, tmp_path, change)
    go_back(tmp_path)
    with pytest.raises(ReproError, match=cause):
        launch(changing_after_an_epoch, tmp_path, change)
    monkeypatch.setenv("DIST_REPRO_EXACT", "0")
    assert launch(changing_after_an_epoch, tmp_path, change) != straight
