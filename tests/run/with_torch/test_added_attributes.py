"""Attributes on a container, a loader or a weight. Each is resumed without a step to repeat."""

import collections

import pytest
import torch
from torch import nn
from torch.utils import data

from dist_repro import ReproError, Run
from dist_repro.torch import DataLoader
from tests.run.with_torch.test_replaced_data import X, go_back, in_a_variable, in_an_attribute, in_place, launch
from tests.run.with_torch.test_tensor_fields import aged, at_step_1


class Ring(list):
    def __init__(self, size):
        super().__init__([0] * size)
        self.at, self.order, self.scores = 0, [2, 0, 1], []

    def put(self, value):
        self[self.order[self.at % 3]] = value
        self.at += 1
        self.scores.append(value)
        return self

    def summary(self):
        return [*self[:3], self.at, sum(self.scores), *self.order]


class Window(collections.deque):
    total = 0

    def put(self, value):
        self.append(value)
        self.total += value


class Slotted(dict):
    __slots__ = ("age",)


class OwnDict(dict):
    def __init__(self):
        self.__dict__ = self


class Mirrored(dict):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        super().__setitem__(name, value)

    __setitem__ = __setattr__


class Lookup(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class Pair(collections.namedtuple("Pair", "left right")):
    pass


class Bag(set):
    pass


class Counted(data.DataLoader):
    _passes = 0

    def __iter__(self):
        self._passes += 1
        return (batch * self._passes for batch in super().__iter__())


class Weight(nn.Parameter):
    pass


def age(value):
    return getattr(value, "age", -1)


def with_own_weight():
    layer = nn.Linear(1, 1)
    layer.weight = Weight(torch.ones(1, 1))
    return layer


CASES = {
    "a list": (lambda: Ring(3), Ring.put, Ring.summary),
    "a long list": (lambda: Ring(300), Ring.put, Ring.summary),
    "a new list": (lambda: Ring(3), lambda old, step: (Ring(3) if step == 1 else old).put(step), Ring.summary),
    "a new long list": (lambda: Ring(3), lambda old, step: (Ring(300) if step == 1 else old).put(step), Ring.summary),
    "only an attribute": (lambda: Ring(3), aged, age),
    "a deleted one": (lambda: aged(Ring(3), 0), at_step_1(lambda ring: delattr(ring, "age")), age),
    "a deque": (lambda: Window([0, 0], 2), in_place(Window.put), lambda window: [*window, window.total]),
    "a slot": (Slotted, aged, age),
    "a dict that is its attributes": (OwnDict, aged, lambda own: [age(own), own.get("age", -1)]),
    "one that has each twice": (Mirrored, aged, lambda own: [age(own), own.get("age", -1)]),
    "one that looks them up": (lambda: Lookup(age=0), aged, age),
    "a tuple": (lambda: Pair(1, 2), aged, age),
    "a stock loader": (lambda: data.DataLoader(X), aged, age),
    "our loader": (lambda: DataLoader(X), aged, age),
    "a loader's subclass": (lambda: Counted(X), lambda loader, _: loader, lambda loader: next(iter(loader))),
    "a weight's subclass": (with_own_weight, in_place(lambda one, _: aged(one.weight, 0)), lambda one: age(one.weight)),
}


@pytest.mark.parametrize("train", [in_a_variable, in_an_attribute])
@pytest.mark.parametrize("name", CASES)
def test_it_comes_back(tmp_path, name, train):
    straight = launch(train, tmp_path, *CASES[name])
    assert straight[4] != straight[0]
    for step in (2, 4):  # the later checkpoint is that of a resumed run
        go_back(tmp_path, step)
        assert launch(train, tmp_path, *CASES[name]) == straight


def in_state(path, make, change, use):
    seen, value = [], make()
    with Run(path, {"seen": seen, "value": value}, save_every=1, keep=9, trace=False) as run:
        run.resume()
        for step in run.steps(6):
            seen.append(use(change(value, step)))
    return seen


@pytest.mark.parametrize(
    ("train", "make"), [(in_state, lambda: DataLoader(X)), (in_an_attribute, Bag)], ids=["our loader", "a set"]
)
def test_it_comes_back_in_state(tmp_path, train, make):
    straight = launch(train, tmp_path, make, aged, age)
    go_back(tmp_path)
    assert launch(train, tmp_path, make, aged, age) == straight and straight[5] > 4


@pytest.mark.parametrize(("train", "make"), [(in_state, Slotted), (in_a_variable, Bag)], ids=["an entry", "a set"])
def test_the_others_stop_the_first_launch(tmp_path, train, make):
    with pytest.raises(ReproError, match="cannot store"):
        launch(train, tmp_path, make, lambda _, step: aged(make([(step, 1)]), 0), age)
