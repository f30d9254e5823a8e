"""Hugging Face iterable datasets, WebDataset and torchdata."""

import functools
import json
import random

import datasets
import pytest
import torch
import webdataset as wds
from torchdata.stateful_dataloader import StatefulDataLoader

import dist_repro
from dist_repro import ReproError, ReproWarning
from tests.torch.iterables import ids_by_epoch, read, resumes_exactly
from tests.torch.training import Noisy, bits

SIZE = 70


def hugging_face(folder, shuffled=True):
    files = sorted(map(str, folder.glob("*.jsonl")))
    dataset = datasets.IterableDataset.from_generator(rows, gen_kwargs={"files": files})
    dataset = dataset.shuffle(seed=1, buffer_size=16, max_buffer_input_shards=1) if shuffled else dataset
    return dataset.map(lambda row: {"draw": random.random()})


def rows(files):
    for path in files:
        with open(path) as lines:
            yield from map(json.loads, lines)


def web_dataset(folder):
    dataset = wds.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=7).shuffle(16, initial=8)
    return dataset.map(lambda row: {"id": int(row["cls"]), "draw": random.random()})


def pairs(rows):
    return [(row["id"], row["draw"]) for row in rows]


@pytest.fixture
def folder(tmp_path):
    for index, (start, end) in enumerate(zip([0, 20, 23, 40, 49, 60, 64], [20, 23, 40, 49, 60, 64, SIZE])):
        (tmp_path / f"{index}.jsonl").write_text("".join(f'{{"id": {id}}}\n' for id in range(start, end)))
        with wds.TarWriter(str(tmp_path / f"{index}.tar")) as tar:
            for id in range(start, end):
                tar.write({"__key__": str(id), "cls": id})
    return tmp_path


@pytest.mark.parametrize("make", [hugging_face, functools.partial(hugging_face, shuffled=False), web_dataset])
def test_each_item_comes_once_and_resumes_exactly_with_other_workers(three, folder, make):
    options = {"then": {"num_workers": 2}, "collate_fn": pairs}
    by_rank = three.run(lambda: resumes_exactly(folder, lambda: make(folder), lambda _: [2, 9], **options))
    first, second = ids_by_epoch(by_rank)
    assert sorted(first) == sorted(second) == list(range(SIZE))
    assert (first == second) == isinstance(make, functools.partial)


def test_controls_their_own_ways_lose_or_change_items(folder):
    dataset = hugging_face(folder)
    first = [row["id"] for row, _ in zip(dataset, range(20))]
    (restored := hugging_face(folder)).load_state_dict(dataset.state_dict())
    assert first + [row["id"] for row in restored] != [row["id"] for row in hugging_face(folder)]
    assert len({tuple(row["id"] for row in web_dataset(folder)) for _ in range(2)}) == 2


def test_default_shards_take_and_resampling(folder):
    def shuffled():
        return hugging_face(folder, shuffled=False).take(30).shuffle(seed=0, buffer_size=8)

    def resampled():
        dataset = wds.WebDataset(sorted(map(str, folder.glob("*.tar"))), resampled=True, shardshuffle=False)
        return dataset.map(lambda row: {"id": int(row["cls"]), "draw": 0}).with_epoch(8)

    seen = resumes_exactly(folder / "a", shuffled, lambda _: [3], collate_fn=pairs)
    assert sorted(ids_by_epoch([seen])[0]) == list(range(30))
    first, second = ids_by_epoch([resumes_exactly(folder / "b", resampled, lambda _: [3], collate_fn=pairs, shards=3)])
    assert len(first) == 24 and first != second
    with pytest.raises(ReproError, match="more than the 7 files"):
        read(folder / "c", resampled, shards=8)


def test_a_stateful_dataloader_is_accepted_in_state(tmp_path, monkeypatch):
    def train(path, stop=None, registered=True, **options):
        dist_repro.init(1)
        dataset = Noisy(20)
        loader, counters, seen = StatefulDataLoader(dataset, 4, shuffle=True, **options), {"epoch": 0}, {}
        state = {"loader": loader if registered else None, "counters": counters, "rng": dataset.rng}
        dataset.rng.bit_generator.state = type(dataset.rng.bit_generator)(1).state
        run = dist_repro.Run(path, state, save_every=1, trace=registered, exempt="seen")
        run.resume()
        for epoch in range(counters["epoch"], 3):
            counters["epoch"] = epoch
            for batch in run.steps(loader):
                if run.steps_done == stop:
                    return None
                seen[run.steps_done] = bits([batch, torch.rand(1)])
        return seen

    for registered, stop in [(True, 7), (True, 10), (False, 7)]:
        if not registered:  # the control must not get it back as a variable
            monkeypatch.setattr("dist_repro.run.reentry.Reentry._put_back", lambda *_, **__: [])
        straight = train(tmp_path / f"straight{registered}{stop}", registered=registered)
        train(tmp_path / f"{registered}{stop}", stop, registered)
        resumed = train(tmp_path / f"{registered}{stop}", registered=registered)
        assert (resumed == {step: straight[step] for step in range(stop, 15)}) == registered
    with pytest.warns(ReproWarning, match="workers' generators"):
        train(tmp_path / "workers", num_workers=1)
