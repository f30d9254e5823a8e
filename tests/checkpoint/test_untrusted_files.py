"""Checkpoints that are damaged, or were never written by dist_repro."""

import collections
import json
import os
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import xxhash

import dist_repro
from dist_repro import ReproError, ReproWarning
from dist_repro.checkpoint import manifest
from tests.checkpoint.test_encoding import exactly
from tests.harness import files
from tests.harness.cli import diff
from tests.harness.numpy_job import finish, new_run

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def folder(tmp_path):
    finish(tmp_path / "run", 2, save_every=2, trace=False)
    return files.file_of(tmp_path / "run", 2, "manifest").parent


def seal(folder, text):
    rest = text.removeprefix("{").encode()
    (folder / "manifest.json").write_bytes(b'{"checksum": "%s",\n' % xxhash.xxh3_128_hexdigest(rest).encode() + rest)


def edit_manifest(folder, change):
    fields = json.loads((folder / "manifest.json").read_text())
    del fields["checksum"]
    change(fields)
    seal(folder, json.dumps(fields))


def edit_state(folder, change):
    (path,) = folder.glob("state-*")
    path.write_bytes(data := change(path.read_bytes()))
    edit_manifest(folder, lambda m: m["files"][0].update(size=len(data), checksum=xxhash.xxh3_128_hexdigest(data)))


def mutate(path, others, choose):
    data = bytearray(path.read_bytes())
    at, length = choose.randrange(len(data)), choose.choice([1, 2, 8, 100, 5000])
    variants = [
        data[:at] + bytes([data[at] ^ 1 << choose.randrange(8)]) + data[at + 1 :],
        data[:at] + bytes(length) + data[at + length :],
        data[:at] + choose.randbytes(length) + data[at:],
        data[:at] + data[at + length :],
        data[:at],
        data[at:] + data[:at],
        data + data[-length:],
        choose.choice(others).read_bytes(),
    ]
    path.write_bytes(choose.choice(variants))


@pytest.mark.slow
def test_any_mutation_gives_an_error_or_the_right_state(tmp_path):
    finish(tmp_path, 4, save_every=2, trace=False)
    right = {step: exactly(dist_repro.load(tmp_path, step=step)) for step in (2, 4)}
    originals = {path: path.read_bytes() for path in sorted(tmp_path.glob("checkpoints/*/*"))}
    choose, outcomes = random.Random(0), collections.Counter()
    for _ in range(1500):
        for path in choose.sample(list(originals), choose.choice([1, 1, 2, 3])):
            mutate(path, list(originals), choose)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            try:
                assert exactly(dist_repro.load(tmp_path)) == right[2 if said else 4]
                outcomes[len(said)] += 1
            except ReproError:
                outcomes["error"] += 1
        for path, data in originals.items():
            path.write_bytes(data)
    assert set(outcomes) == {0, 1, "error"}


def scramble(node, choose):
    """Replace one value somewhere in a JSON tree."""
    name = choose.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if isinstance(node[name], (dict, list)) and node[name] and choose.random() < 0.85:
        scramble(node[name], choose)
    else:
        node[name] = choose.choice([None, -1, 10**30, 1.5, "", "|O", "os.system", "../x", [], [[0]], {}, {"$": "eval"}])


@pytest.mark.slow
def test_nonsense_with_right_checksums_is_a_clear_error(folder, tmp_path):
    choose, outcomes = random.Random(0), set()
    originals = {path: path.read_bytes() for path in folder.iterdir()}

    def scramble_state(data):
        shared, rest = data.split(b"\n", 1)
        scramble(tree := json.loads(shared), choose)
        return json.dumps(tree).encode() + b"\n" + rest

    for index in range(400):
        edit_state(folder, scramble_state) if index % 3 else edit_manifest(folder, lambda m: scramble(m, choose))
        for read in (dist_repro.load, lambda path: new_run(tmp_path / "new", trace=False)[0].resume(source=path)):
            try:
                read(folder)
                outcomes.add("read")
            except (ReproError, ReproWarning):
                outcomes.add("refused")
        for path, data in originals.items():
            path.write_bytes(data)
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("name", ["../../outside", "/absolute/tensors-0000000000000000.safetensors", "a\0b"])
def test_a_manifest_cannot_point_outside(folder, name):
    edit_manifest(folder, lambda fields: fields["files"][1].update(name=name))
    with pytest.raises(ReproError, match="not a whole manifest"):
        dist_repro.load(folder)


@pytest.mark.parametrize("stem", ["manifest", "state", "tensors"])
@pytest.mark.parametrize("make", [os.symlink, lambda _, path: os.mkfifo(path)])
def test_links_and_pipes_are_not_opened(folder, tmp_path, stem, make):
    (path,) = folder.glob(f"{stem}*")
    make(path.rename(tmp_path / "outside"), path)
    with pytest.raises(ReproError, match="link or a special file"):
        dist_repro.load(folder)


def test_the_limits(folder):
    edit_state(folder, lambda data: b"[" * 10**6 + data)
    with pytest.raises(ReproError, match="nested more than 64 deep"):
        dist_repro.load(folder)
    seal(folder, '{"x": ' + "[" * 10**6)
    with pytest.raises(ReproError, match="nested more than 16 deep"):
        dist_repro.load(folder)
    os.truncate(folder / "manifest.json", 1 << 36)  # reading it would exhaust the memory
    with pytest.raises(ReproError, match="at most 16,777,216"):
        dist_repro.load(folder)


def test_brackets_in_text_are_no_nesting():
    assert manifest.nesting(json.dumps({"a": ['"[[[\\', "{{{", {"b": '\\"['}]}).encode()) == 3


def test_a_checkpoint_under_another_steps_name_is_damaged(folder):
    shutil.copytree(folder, folder.with_name("step-000000000007"))
    with pytest.warns(ReproWarning, match="is the manifest of step 2"):
        assert new_run(folder.parent.parent)[0].resume() == 2


@pytest.mark.parametrize("version", range(1, manifest.VERSION + 1))
@pytest.mark.usefixtures("any_environment")
def test_every_format_version_opens(tmp_path, version):
    """Each fixture is `finish(path, 3, save_every=2)`, as written by that version. Never write one again."""
    path = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "old")
    run, state = new_run(tmp_path / "now")
    assert run.resume(source=path) == 2
    assert (state["weights"].tobytes(), state["counters"]) == (finish(tmp_path / "two", 2)[1], {"seen": 2})
    assert isinstance(dist_repro.load(path)["weights"], np.ndarray)
    assert finish(path, 5) == (2, finish(tmp_path / "five", 5)[1])
    assert diff(FIXTURES / f"format-{version}", tmp_path / "five")["verdict"] == "identical"
