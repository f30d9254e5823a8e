"""Whatever a step changes, wherever it is held, each virtual rank has its own, as a real rank has."""

import collections
import dataclasses
import functools
import itertools
import types

import numpy as np
import pytest
import torch

from dist_repro import ReproError
from tests.integrations import hooked
from tests.integrations.test_virtual_ranks import ROWS, by_process, check_any_count, hugging_face, lightning

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::ResourceWarning"),
    pytest.mark.only_in("peers"),
]


@dataclasses.dataclass
class Meter:
    total: float = 0.0

    def add(self, value):
        self.total += value
        return self.total


class Slotted:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0.0


class Hoarding(hooked.Net):
    """Each of these steers the loss. Each job runs in a process of its own, so the class starts afresh."""

    def __init__(self):
        super().__init__()
        self.bank, self.queue = np.zeros(2_200_000), torch.zeros(300_000)
        self.rows, self.by_class = [torch.zeros(2) for _ in range(70)], {n: [] for n in range(70)}
        self.deep = functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(5), Meter())
        self.meters, self.slotted, self.late = [(Meter(), "a")], Slotted(), None
        self.window, self.recent = collections.deque(maxlen=3), collections.OrderedDict(a=1.0, b=2.0)
        self.sobol, self.seen = torch.quasirandom.SobolEngine(1), set()
        self.center = torch.zeros(1)
        self.same_center, self.history = [self.center], []

    def forward(self, x, labels):
        found = super().forward(x, labels)
        if self.training:
            found["loss"] = found["loss"] * (1 + np.sin(sum(self.changed(x.sum().item()))) / 4)
        return found

    def changed(self, value):
        self.bank[-1] += value
        self.queue[-1] += value
        self.rows[69].data.add_(value)
        self.by_class[69].append(value)
        self.slotted.total += value
        self.late = self.late or Meter()
        self.window.append(torch.tensor(value))
        self.recent.move_to_end("a" if value > 0 else "b")
        self.seen.add(round(value))
        self.center += value
        self.history.append({"value": torch.tensor(value)})
        yield from (self.bank[-1], self.queue[-1].item(), self.rows[69][0].item(), sum(self.by_class[69]))
        yield from (self.deep.inner.inner.inner.inner.inner.add(value), self.meters[0][0].add(value))
        yield from (self.slotted.total, self.late.add(value), sum(self.window).item(), self.sobol.draw(1).item())
        yield from (next(iter(self.recent.values())), len(self.seen), self.same_center[0].item())


def hoarding(job, path, source=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hooked, "Net", Hoarding)
        return job(path, source, data=ROWS, **options)


JOBS = {
    "lightning": functools.partial(hoarding, lightning, module={"monitor": "loss_epoch"}),
    "hugging_face": functools.partial(hoarding, hugging_face),
}


def test_attributes_of_any_size_and_depth(launch, tmp_path):
    one, _ = check_any_count(launch, tmp_path, JOBS, 3, 2)
    real = {name: functools.partial(job, virtual=None) for name, job in JOBS.items()}
    four = by_process(launch, 4, real, tmp_path / "4")[0]
    for name in JOBS:
        assert four[name][0]["bits"] == one[name][0]["bits"], name


calls, noise = 0, np.random.default_rng(3)


def scale():
    global calls
    calls += 1
    return calls + noise.random()


def make_counter():
    total = 0.0

    def add(value):
        nonlocal total
        total += value
        return total

    return add


counter = make_counter()


class WithVariables(hooked.Net):
    steps = 0

    def forward(self, x, labels):
        found = super().forward(x, labels)
        if self.training:
            WithVariables.steps += 1
            found["loss"] = found["loss"] * (1 + np.sin(scale() + counter(x.sum().item()) + self.steps) / 4)
        return found


def with_variables(path, source=None, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hooked, "Net", WithVariables)
        return hugging_face(path, source, data=ROWS, **options)


def test_globals_closures_and_attributes_of_classes(launch, tmp_path):
    one, _ = check_any_count(launch, tmp_path, {"": with_variables}, 3, 2)
    four = by_process(launch, 4, {"": functools.partial(with_variables, virtual=None)}, tmp_path / "4")[0]
    assert four[""][0]["bits"] == one[""][0]["bits"]


class WithIterator(hooked.Net):
    def __init__(self):
        super().__init__()
        self.unlabelled = itertools.cycle(torch.randn(3, 4))

    def forward(self, x, labels):
        return super().forward(x + next(self.unlabelled), labels)


def test_an_iterator_that_the_step_uses_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(hooked, "Net", WithIterator)
    with pytest.raises(ReproError, match=r"iterator model\.unlabelled"):
        hugging_face(tmp_path)
