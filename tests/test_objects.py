"""Frozen vectors of the searches through users' objects.

The paths of generators decide users' bits, and checkpoints store attributes' paths and datasets' fingerprints.
"""

import functools
import random
import sys
import types
from collections import deque, namedtuple

import numpy as np
import pytest

from dist_repro.data import contents
from dist_repro.rng import dataset_generators
from dist_repro.state import heap
from dist_repro.state.aliases import Originals
from dist_repro.verify.inside import variables

GLOBAL = random.Random()
Record = namedtuple("Record", "name label")


class Plain:
    def __init__(self, **values):
        vars(self).update(values)


class Slotted:
    __slots__ = ("held", "unset")

    def __init__(self, held):
        self.held = held


class Drawing(Plain):
    dist_repro_exempt = ("cache",)
    on_class = random.Random()

    @property
    def noise(self):
        return GLOBAL.random()


class Dataset(Plain):
    def __len__(self):
        return self.size

    def __getitem__(self, index):
        raise AssertionError("a sample was read")


def awkward():
    """It has a cycle, slots, closures, exemptions, and objects that are reached by a long path and by a short one."""
    captured, default, shared = random.Random(), random.Random(), Plain(rng=random.Random(), count=1)
    root = Drawing(
        deep=Plain(deeper=Plain(shared=shared, rng=np.random.default_rng())),
        by_key={"a": shared, (1, 2): Plain(rng=random.Random(), hidden=1), 3: [Slotted(random.Random())]},
        cache=Plain(rng=random.Random()),
        own_exemption=Drawing(dist_repro_exempt=("other",), cache=random.Random(), other=random.Random()),
        closure=lambda scale=(default,): captured.random(),
        partial=functools.partial(print, random.Random(), rng=np.random.RandomState()),
        method=random.Random().random,
        queue=deque([random.Random()]),
        space=types.SimpleNamespace(rate=0.5),
    )
    root.deep.cycle = root
    return root


def generator_paths(**roots):
    return [found.path for found in dataset_generators.find(**roots)]


def test_the_paths_and_order_of_generators():
    root = awkward()
    assert generator_paths(d=root, again=root, near=root.deep.deeper.rng) == [
        "near",
        "d.own_exemption.cache",
        "d.closure.captured",
        "d.method.self",
        "d.queue[0]",
        "d.class.on_class",
        "d.by_key['a'].rng",
        "d.by_key[1].rng",
        "d.partial.args[0]",
        "d.partial.keywords['rng']",
        "d.by_key[3][0].held",
        "d.closure.defaults[0][0]",
        "d.class.noise.GLOBAL",
    ]


def test_the_limits_of_the_search_for_generators():
    records = [Record("a.jpg", number) for number in range(1000)]
    assert generator_paths(d=[*records, *[0] * 23, random.Random()]) == ["d[1023]"]
    assert generator_paths(d=[*records, *[0] * 24, random.Random()]) == []
    assert generator_paths(d=[*[0] * 63, random.Random(), *records]) == ["d[63]"]
    assert generator_paths(d=[*[0] * 64, random.Random(), *records]) == []
    assert generator_paths(d=[*[[0, 0, 0]] * 511, [random.Random()]]) == ["d[511][0]"]
    assert generator_paths(d=[*[[0, 0, 0]] * 512, [random.Random()]]) == []


def test_only_the_nearest_functions_of_another_library_are_followed(monkeypatch):
    library = types.ModuleType("some_library")
    vars(library).update(__version__="1", __file__="some_library.py", random=random)
    monkeypatch.setitem(sys.modules, "some_library", library)
    for n in range(502):
        exec(f"rng{n} = random.Random()\ndef draw{n}(): return rng{n}.random()", vars(library))
    exec("class Data:\n    def __getitem__(self, index): pass", vars(library))
    functions = [getattr(library, f"draw{n}") for n in range(502)]
    assert generator_paths(d=functions) == [f"d[{n}].rng{n}" for n in range(500)]
    assert len(generator_paths(d=library.Data(), f=functions)) == 502


def attribute_paths(roots):
    return [path for path in heap.signature_of(roots) if not path.endswith(heap.CONTENTS)]


def test_the_paths_of_attributes():
    root = awkward()
    assert set(attribute_paths({"": root, "[twice]": root.space, "[again]": root.space})) >= {
        *(".deep", ".by_key", ".own_exemption", ".closure", ".partial", ".method", ".queue", ".space"),
        *("[twice].rate", ".deep.deeper", ".deep.cycle", ".by_key['a'].count", ".deep.deeper.shared"),
    }


@pytest.mark.parametrize(
    ("container", "paths"),
    [
        ([*[0] * 17, Plain(x=1)], [".held", ".held[17].x"]),
        ([[[Plain(x=1), [Plain(y=1)]]]], [".held", ".held[0][0][0].x", ".held[0][0][1][0].y"]),
        ({(1, 2): Plain(x=1)}, [".held", ".held[#0].x"]),
        ([Plain(x=1)] * 4096, [".held", ".held[0].x"]),
        ([Plain(x=1)] * 4097, [".held"]),  # it is judged as a whole
    ],
)
def test_the_paths_inside_containers(container, paths):
    assert attribute_paths({"": Slotted(container)}) == paths


def part(start, size=5, **others):
    return Dataset(size=size, rows=np.arange(start, start + size, dtype="<i8"), **others)


def test_the_fingerprints_of_datasets():
    shared = part(0, names=[f"/data/{number}.jpg" for number in range(5)])
    nested = part(10, a=part(20, inner=shared), b=shared, z=part(30, cache=[1] * 5, dist_repro_exempt=("cache",)))
    nested.a.cycle = nested
    subset = Dataset(size=2, indices=[3, 1], dataset=[(number, "label") for number in range(200)])
    many = Dataset(size=1, parts=[part(number, inner=part(-number)) for number in range(70)], tail=[7])
    assert list(map(contents.fingerprint, [nested, subset, many, Dataset(size=3)])) == [
        "b4af46d05a962a3c",
        "689dcdae71c2dd05+751f2fb9a7e585ed",
        "fa4d8616e4d89454",
        None,
    ]


def test_the_places_of_a_containers_items():
    shared = [np.zeros(1)]
    assert Originals({"a": ({"deep": shared}, 1), (1, 2): shared, "z": {3}}).remaining() == [
        ("a", 0),
        ("a", 0, "deep"),
        ("a", 0, "deep", 0),
        ((1, 2),),
        ((1, 2), 0),
        ("z",),
    ]


def test_the_names_of_a_scripts_variables():
    shared = Plain(count=1)
    root = Plain(first=shared, table={"a": shared, (1,): 2}, long=[0] * 9, deep=[[[[[1]]]]], draw=GLOBAL.random)
    root.cycle = root
    live = [variables.Variable("x", root, "train.py:1"), variables.Variable("y", root.table, "train.py:2")]
    assert [f"{one.name} {one.place[-1]}" for one in variables.reachable(live)] == [
        "x 1",
        "y 2",
        "x.first 1",
        "x.table 1",
        "x.long 1",
        "x.deep 1",
        "x.draw 1",
        "x.cycle 1",
        "y['a'] 2",
        "x.first.count 1",
        "x.deep[0] 1",
        "x.deep[0][0] 1",
        "x.deep[0][0][0] 1",
    ]
