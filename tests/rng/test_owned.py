import functools
import importlib
import random
import runpy
import sys
from unittest import mock

import numpy as np

from dist_repro.rng import dataset_generators
from dist_repro.rng.keys import key

MODULE_LEVEL = np.random.default_rng()


class Slotted:
    __slots__ = ("rng", "unset")

    def __init__(self):
        self.rng = random.Random()


class Holder:
    dist_repro_exempt = ("fixed",)
    on_class = np.random.RandomState()

    def __init__(self):
        captured = np.random.default_rng()
        self.fixed = np.random.default_rng(0)
        self.nested = {"a": [(Slotted(),)]}
        self.closure = lambda: captured.random()
        self.partial = functools.partial(print, rng=np.random.Generator(np.random.Philox()))
        self.method = random.Random().random
        self.modern = np.random.RandomState(np.random.PCG64())
        self.stateless = random.SystemRandom()
        self.cycle = self

    def __getitem__(self, index):
        return MODULE_LEVEL.random()

    def __getattr__(self, name):
        raise AssertionError("the search ran the user's code")


def test_generators_are_found_wherever_they_are_held():
    assert {found.path for found in dataset_generators.find(d=Holder())} == {
        "d.nested['a'][0][0].rng",
        "d.closure.captured",
        "d.partial.keywords['rng']",
        "d.method.self",
        "d.modern",
        "d.class.on_class",
        "d.class.__getitem__.MODULE_LEVEL",
    }


def test_generators_are_found_through_the_users_own_modules(tmp_path, monkeypatch):
    (tmp_path / "my_project").mkdir()
    (tmp_path / "my_project/helpers.py").write_text(
        "import random, my_project\n"
        "rng, other, unused = random.Random(), random.Random(), random.Random()\n"
        "def augment(): return other.random()\n"
    )
    (tmp_path / "train.py").write_text(
        "import random, my_project.helpers\n"
        "def fetch(): return my_project.helpers.rng.random() + my_project.helpers.augment() + random.random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        found = dataset_generators.find(d=runpy.run_path(str(tmp_path / "train.py"))["fetch"])
    finally:
        del sys.modules["my_project"], sys.modules["my_project.helpers"]
    assert [one.path for one in found] == ["d.my_project.helpers.rng", "d.my_project.helpers.augment.other"]


def test_each_gets_its_own_repeatable_stream_and_is_put_back():
    def draws(stream):
        found = dataset_generators.find(d=Holder())
        before = [repr(item.kind.get(item.generator)) for item in found]
        with dataset_generators.preserved(found):
            dataset_generators.rekey(found, stream)
            values = [item.generator.random() for item in found]
        assert before == [repr(item.kind.get(item.generator)) for item in found]
        return values

    assert draws(key(1)) == draws(key(1))
    assert len({*draws(key(1)), *draws(key(2))}) == 14


def test_long_containers_are_searched_only_if_they_begin_with_generators():
    assert len(dataset_generators.find(d=[Slotted() for _ in range(2000)])) == 2000
    assert dataset_generators.find(d=[("path", 1)] * 2000 + [Slotted()]) == []
    assert len(dataset_generators.find(d=[("path", 1)] * 1000 + [Slotted()])) == 1


def test_where_the_code_is_installed_does_not_matter(tmp_path, monkeypatch):
    def paths(folder):
        folder.mkdir(parents=True)
        (folder / "my_data.py").write_text("import random\nrng = random.Random()\ndef fetch(): return rng.random()\n")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(folder)
            fetch = importlib.import_module("my_data").fetch
            found = [one.path for one in dataset_generators.find(d=fetch)]
        del sys.modules["my_data"]
        return found

    assert paths(tmp_path / "checkout") == paths(tmp_path / "lib/site-packages") == ["d.rng"]


def test_a_larger_nested_index_is_no_more_work():
    def looks(classes):
        index = {label: [(f"{number}.jpg", label) for number in range(500)] for label in range(classes)}
        with mock.patch.object(search, "_count_plain", autospec=True, side_effect=search._count_plain) as counting:
            assert len(dataset_generators.find(d=[index, random.Random()])) == 1
        return counting.call_count

    search = dataset_generators._Search
    assert looks(20) == looks(200)
