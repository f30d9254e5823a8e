"""Objects of any shape and size come back from a checkpoint as they were, with their shared references."""

import array
import collections
import dataclasses
import enum
import functools
import itertools
import json
import logging
import os
import random
import types

import numpy as np
import pytest

import dist_repro
from dist_repro import ReproError, Run
from dist_repro.state.attributes import Attributes
from tests.harness import files

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED BLUE")


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)

    def method(self):
        return self


class Slotted:
    __slots__ = ("one", "other")


@dataclasses.dataclass(frozen=True)
class Frozen:
    item: object


class Table(dict):
    pass


def leaf(draw):
    return draw.choice(
        [
            lambda: draw.choice([None, True, -0.0, float("nan"), 1 << 70, "text", b"\0", 1j, range(3), Colour.BLUE]),
            draw.random,
            lambda: np.float32(draw.random()),
            lambda: np.full(draw.choice([(), 3, (2, 3)]), draw.random(), order=draw.choice("CF")),
            lambda: np.zeros(2, [("a", "i2"), ("b", "f4", 2)]),
            lambda: np.random.default_rng(draw.randrange(9)),
            lambda: random.Random(draw.randrange(9)),
            lambda: {draw.randrange(8) for _ in range(3)},
            lambda: array.array("i", [draw.randrange(9)]),
            lambda: draw.choice([abs, os.path.join, Plain]),
        ]
    )()


def make(draw, known, depth=0):
    """A new value, which may hold the objects in `known`."""
    if known and draw.random() < 0.2:
        return draw.choice(known)
    if depth > 2 or draw.random() < 0.3:
        return leaf(draw)
    items = [make(draw, known, depth + 1) for _ in range(draw.choice([2, 2, 3, 20] if depth > 1 else [2, 3]))]
    named = {f"field_{index}": item for index, item in enumerate(items)}
    cells = np.empty(len(items), object)
    for index, item in enumerate(items):
        cells[index] = item
    slotted = Slotted()
    slotted.one = items[0]
    return draw.choice(
        [
            *(items, tuple(items), collections.deque(items, 30), Pair(*items[:2]), cells, named, Table(named)),
            *(collections.OrderedDict(enumerate(items)), collections.defaultdict(list, named), {(1, 2): items}),
            *(Plain(**named), types.SimpleNamespace(**named), slotted, Frozen(items[0]), Plain(**named).method),
        ]
    )


def parts(value):
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, (list, tuple, collections.deque)) or getattr(value, "dtype", None) == np.dtype(object):
        return list(enumerate(value))
    if isinstance(value, types.MethodType):
        return [("self", value.__self__)]
    if type(value) is Slotted:
        return [(name, getattr(value, name)) for name in Slotted.__slots__ if hasattr(value, name)]
    return sorted(vars(value).items()) if type(value) in (Plain, Frozen, types.SimpleNamespace) else None


def description(root):
    """All that the root reaches, with a number for each object that can change, and those objects."""
    numbers, found, lines, waiting = {}, [], [], collections.deque([root])
    while waiting:
        value = waiting.popleft()
        held = parts(value)
        can_change = isinstance(value, (np.ndarray, np.random.Generator, random.Random, set, array.array))
        if can_change or (held is not None and not isinstance(value, (tuple, types.MethodType))):
            if id(value) in numbers:
                lines.append(numbers[id(value)])
                continue
            numbers[id(value)] = len(found)
            found.append(value)
        if held is not None:
            lines.append([type(value), [key for key, _ in held], getattr(value, "maxlen", None)])
            waiting += [item for _, item in held]
        elif isinstance(value, (np.random.Generator, random.Random)):
            lines.append(value.getstate() if isinstance(value, random.Random) else value.bit_generator.state)
        elif isinstance(value, np.ndarray):
            lines.append([value.dtype, value.shape, value.tobytes()])
        else:
            lines.append(repr(sorted(value) if isinstance(value, set) else value))
    return lines, found


def change(draw, root):
    known = description(root)[1]
    target, new = draw.choice(known), make(draw, known, 1)
    if isinstance(target, (np.random.Generator, random.Random)):
        target.random()
    elif isinstance(target, np.ndarray):
        target[(0,) * target.ndim] = new if target.dtype == object else draw.randrange(9)
    elif isinstance(target, (set, array.array)):
        (target.add if isinstance(target, set) else target.append)(draw.randrange(8))
    elif isinstance(target, (list, collections.deque)):
        draw.choice([lambda: target.append(new), target.reverse, lambda: target and target.pop()])()
    elif isinstance(target, dict):
        target[draw.choice([*target, "new", 7])] = new
        if isinstance(target, collections.OrderedDict):
            target.move_to_end(next(iter(target)))
    elif type(target) is not Frozen:
        name = draw.choice(Slotted.__slots__ if type(target) is Slotted else [*sorted(vars(target)), "new"])
        delattr(target, name) if hasattr(target, name) and draw.random() < 0.3 else setattr(target, name, new)


def shaped(path, seed, stops):
    """Each launch builds the same objects, and each step changes them."""
    for stop in stops:
        dist_repro.init(1)
        draw, root = random.Random(seed), Plain()
        for index in range(4):
            setattr(root, f"part_{index}", make(draw, description(root)[1]))
        with Run(path, {"root": root}, trace=False, exempt="draw") as run:
            run.resume()
            for step in run.steps(stop):
                for count in range(4):
                    change(random.Random(f"{seed} {step} {count}"), root)
    return description(root)[0]


@pytest.mark.parametrize("first", range(0, int(os.environ.get("GRAPH_CASES", 30)), 10))
def test_any_objects_are_equal_after_a_resume_and_share_what_they_shared(tmp_path, first):
    for seed in range(first, first + 10):
        assert shaped(tmp_path / f"a{seed}", seed, [2, 5, 8]) == shaped(tmp_path / f"b{seed}", seed, [8]), seed


def test_control_without_the_attributes_they_differ(tmp_path, monkeypatch):
    monkeypatch.setattr(Attributes, "restore", lambda *_, **__: [])
    assert shaped(tmp_path / "a", 0, [5, 8]) != shaped(tmp_path / "b", 0, [8])


def relaunched(path, build, step, where="attribute"):
    """The value after 3 steps and after a resume for 2 more, and that of an unbroken run."""

    def launch(path, total):
        dist_repro.init(1)
        value = build()
        state = {"attribute": {"holder": Plain(value=value)}, "state": {"values": {"value": value}}, "variable": {}}
        with Run(path, state[where], trace=False) as run:
            run.resume()
            for number in run.steps(total):
                step(value, number)
        return description(value)[0]

    launch(path / "resumed", 3)
    return launch(path / "resumed", 5), launch(path / "straight", 5)


def add_transitions(memory, step):
    frames = [np.full(3, step + index, "f") for index in range(1501)]
    memory.extend(map(Pair, frames, frames[1:]))


LARGE = {
    "numbers": (list, lambda values, step: values.extend(np.arange(30_000.0 + step).tolist())),
    "transitions that share their frames": (lambda: collections.deque(maxlen=5000), add_transitions),
    "one item of many": (lambda: [np.zeros(1) for _ in range(6000)], lambda values, step: values[4321].__iadd__(step)),
    "one value of an array": (lambda: np.zeros(9_000_001), lambda values, step: values.__setitem__(7 + step, 1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("where", ["attribute", "state", "variable"])
@pytest.mark.parametrize("name", LARGE)
def test_no_size_decides_what_is_saved(tmp_path, name, where):
    resumed, straight = relaunched(tmp_path, *LARGE[name], where)
    assert resumed == straight
    assert max(file.stat().st_size for file in tmp_path.glob("resumed/checkpoints/*/state-*")) < 1_000_000


def test_a_chain_of_many_objects_and_one_of_many_in_a_list(tmp_path):
    def build():
        chain = functools.reduce(lambda after, _: Plain(after=after, count=0), range(1500), None)
        return Plain(chain=chain, many=[Plain(count=0) for _ in range(5000)], last=None)

    def step(value, number):
        value.last = (value.last or value.chain).after
        value.last.count += number
        value.many[4500].count += 1
        value.chain = functools.reduce(lambda after, _: Plain(after=after, count=0), range(100), value.chain)

    resumed, straight = relaunched(tmp_path, build, step)
    assert resumed == straight


def test_a_view_stays_one_and_a_generator_spawns_on(tmp_path):
    def step(value, number):
        value.row = value.rows[1, ::2] if number == 0 else value.row
        value.row += np.random.default_rng(value.seeds.spawn(1)[0]).random() + next(value.counter)
        value.helper = value.helper or Plain(log=logging.getLogger("mine"), sums=collections.defaultdict(lambda: 1))
        value.rows[0] += value.helper.sums[number % 2]
        value.helper.sums[number % 2] += 1

    def build():
        return Plain(rows=np.zeros((2, 4)), seeds=np.random.SeedSequence(1), helper=None, counter=itertools.count())

    resumed, straight = (
        str(one).partition("dtype('float64'), (2, 4)")[2][:300] for one in relaunched(tmp_path, build, step)
    )
    assert resumed == straight != ""


def test_load_builds_no_class(tmp_path):
    relaunched(tmp_path, list, lambda values, step: values.append(Plain(pair=Pair(step, abs))), "state")
    loaded = dist_repro.load(tmp_path / "resumed")["values"]["value"]
    assert loaded[4] == types.SimpleNamespace(pair=(4, "builtins.abs"))


def test_a_class_that_is_gone_stops_the_resume(tmp_path, monkeypatch):
    relaunched(tmp_path, list, lambda values, step: values.append(Slotted()))
    monkeypatch.setattr("dist_repro.checkpoint.classes.find_code", lambda name: None)
    with pytest.raises(ReproError, match=r"state\['holder'\] cannot have .* Slotted of the module .* is not defined"):
        Run(tmp_path / "resumed", {"holder": Plain(value=[])}).resume()


@pytest.mark.parametrize(
    ("make_part", "steps", "named"),
    [(lambda file: np.ones(1).flat, 1, "numpy.flatiter"), (lambda file: Plain(file=file), 2, "_io.TextIOWrapper")],
    ids=["compiled state", "a file beside state"],
)
def test_what_cannot_be_stored_stops_the_run_after_its_first_steps(tmp_path, make_part, steps, named):
    def train(path, **options):
        run = Run(path, {"holder": (holder := Plain(part=None))}, **options)
        for number in run.steps(4):
            taken.append(number)
            holder.part = holder.part or make_part(file)
            if isinstance(holder.part, Plain):
                holder.part.count = number

    dist_repro.init(1)
    with open(os.devnull, "w") as file:
        taken = []
        with pytest.raises(ReproError, match=rf"state\['holder'\]\.part holds a {named}.*dist_repro_exempt"):
            train(tmp_path / "a", exempt="taken")
        assert len(taken) == steps
        train(tmp_path / "b", exempt=["taken", "part"])


class Reader:
    def __init__(self):
        self.opened, self.file, self.shard, self.count, self.done = False, None, None, 0, False

    def read(self, shard):
        if not self.opened or shard != self.shard:
            self.file, self.opened, self.shard = open(os.devnull), True, shard  # noqa: SIM115
        self.count += 1 + len(self.file.read())


def test_what_stands_for_an_open_file_stays_out_and_what_is_beside_it_comes_back(tmp_path):
    for total in 4, 6:
        dist_repro.init(1)
        with Run(tmp_path, {"reader": (reader := Reader())}) as run:
            run.resume()
            assert (reader.opened, reader.shard, reader.done) == (False, None, total == 6)
            for step in run.steps(total):
                reader.read(0)
                reader.done |= step == 3
        reader.file.close()
    assert reader.count == 6


def test_a_secret_in_what_training_makes_is_not_stored(tmp_path):
    def step(value, number):
        value.client = Plain(api_key="hunter2-and-more")
        value.records.append({"password": "hunter2-again", "step": number})

    relaunched(tmp_path, lambda: Plain(records=[]), step)
    stored = files.contents(tmp_path).values()
    assert not any(b"hunter2" in data for data in stored) and any(json.dumps("password").encode() in d for d in stored)
