"""Broken NumPy scripts, each caught at the right step with the right cause."""

import sys

import numpy as np
import pytest

from tests.harness.cli import COMMAND, NUMPY_JOB, diff, edited, found, verify
from tests.harness.processes import Process

UPDATE = "    weights += batch * np.random.rand(8)\n"
STATE = 'state = {"weights": weights}'
#: Without it, they would come back with the loop's variables.
EXEMPT = ("save_every=5", "save_every=5, exempt=['rng', 'seen']")
VOCABULARY = (
    STATE,
    "data[4] = [len(word) for word in set('a bb ccc dddd eeeee ffffff ggggggg hhhhhhhh'.split())]\n" + STATE,
)

# With 12 steps, verify saves after 8 and kills at 9.
BROKEN = {
    "time as the seed": ([("init(1)", "init(time.time_ns())")], (0, [0], "generators", "seed")),
    "time as a seed in a step": (
        [(UPDATE, "    if run.steps_done == 3:\n        random.seed(time.time())\n" + UPDATE)],
        (3, [0], "generators", "reseeding"),
    ),
    "set order": ([VOCABULARY], (4, [0], "batch", "hash seed")),
    "unseeded initial weights": ([("np.zeros(8)", "np.random.default_rng().random(8)")], (0, [0], "state", "set-up")),
    "a forgotten generator": (
        [(STATE, "rng = np.random.default_rng(5)\n" + STATE), ("np.random.rand(8)", "rng.random(8)"), EXEMPT],
        (8, [0], "logged", "forgotten state"),
    ),
    "a forgotten counter": (
        [(STATE, "seen = 0\n" + STATE), (UPDATE, "    seen += 1\n    weights += seen\n"), EXEMPT],
        (8, [0], "logged", "forgotten state"),
    ),
    "data that starts again": ([("run.steps_done : 12", ": 12 - run.steps_done")], (8, [0], "batch", "data position")),
    "a wiped directory": (
        [("run = ", "import shutil\nshutil.rmtree(sys.argv[1], ignore_errors=True)\nrun = ")],
        (9, [0], "state", "wiped directory"),
    ),
    "a draw after the last step": (
        [("run.save()", "weights += time.time()")],
        (12, [0], "state", "unseeded randomness"),
    ),
}

#: For a broken script, words of its advice and the changes that those ask for.
REMEDIES = {
    "time as the seed": ("a fixed number", [("init(time.time_ns())", "init(5)")]),
    "time as a seed in a step": ("Remove the seeding", [("random.seed(time.time())", "pass")]),
    "set order": ("Sort the set", [("in set(", "in sorted(set("), (".split())]", ".split()))]")]),
    "unseeded initial weights": ("no seed reaches", [("default_rng()", "default_rng(dist_repro.derive_seed('w'))")]),
    "a forgotten generator": ("Add it there", [('"weights": weights', '"weights": weights, "rng": rng')]),
    "a forgotten counter": (
        "not in `state`",
        [
            ("seen = 0", "seen = np.zeros(1)"),
            ('"weights": weights', '"weights": weights, "seen": seen'),
        ],
    ),
    "a wiped directory": ("asked to start afresh", [("shutil.rmtree", "if '--fresh' in sys.argv: shutil.rmtree")]),
    "a draw after the last step": (
        "dist_repro.derive_seed(...), and put it in `state`",
        [
            ("time.time()", "late.random()"),
            (STATE, f"late = np.random.default_rng(dist_repro.derive_seed('late'))\n{STATE} | dict(late=late)"),
        ],
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_verify_catches_it_and_its_advice_works(tmp_path, name):
    changes, expected = BROKEN[name]
    report = verify("--", sys.executable, edited(tmp_path, NUMPY_JOB, *changes), tmp_path / "run")
    assert found(report) == expected
    assert report["forgotten"] == (["rng (numpy.random.Generator)"] if name == "a forgotten generator" else [])
    if name == "a forgotten counter":
        assert "`seen` at train.py:9 was 9 and is 1" in report["first_difference"]["explanation"]
    if name == "set order":
        assert "PYTHONHASHSEED" in report["first_difference"]["explanation"]
    if name in REMEDIES:
        words, remedy = REMEDIES[name]
        assert words in report["first_difference"]["explanation"]
        mended = edited(tmp_path, NUMPY_JOB, *changes, *remedy)
        assert verify("--kill-at=9", "--", sys.executable, mended, tmp_path / "run")["verdict"] == "exact"


def test_dist_repro_run_cures_set_order(tmp_path):
    command = [*COMMAND, "run", "--", sys.executable, edited(tmp_path, NUMPY_JOB, VOCABULARY), tmp_path / "run"]
    assert verify("--", *command)["verdict"] == "exact"


def test_diff_catches_a_changed_data_file(tmp_path):
    train = edited(tmp_path, NUMPY_JOB, ("np.arange(400.0).reshape(50, 8)", "np.load(sys.argv[2])"))
    data = np.ones((12, 8))
    for name in "ab":
        np.save(tmp_path / "data.npy", data)
        Process([sys.executable, train, tmp_path / name, tmp_path / "data.npy"]).finish()
        data[7, 3] = np.nextafter(1, 2)
    assert found(diff(tmp_path / "a", tmp_path / "b")) == (7, [0], "batch", "data")


SOUND = {
    "as it is": [],
    "with a drawn seed, stored": [("init(1)", "init(dist_repro.stored_seed(sys.argv[1]))")],
    "with generators for set-up, in state, and under other names": [
        (STATE, "from random import random as uniform\nonce, rng = map(np.random.default_rng, (1, 2))\n" + STATE),
        ('"weights": weights', '"weights": weights, "rng": rng'),
        ("np.random.rand(8)", "rng.random(8) * uniform()"),
    ],
    "reading its own best checkpoint": [
        ("run.save()", "run.save(tag='best')\nassert dist_repro.load(sys.argv[1], tag='best')['weights'].any()")
    ],
    "writing a file into its directory": [("run.resume()", "run.resume()\nopen(sys.argv[1] + '/config', 'w').close()")],
    "in a directory named by the time": [("Run(sys.argv[1],", "Run(f'{sys.argv[1]}/{time.time()}',")],
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_script_raises_no_alarm(tmp_path, name):
    report = verify("--", sys.executable, edited(tmp_path, NUMPY_JOB, *SOUND[name]), tmp_path / "run")
    assert (report["verdict"], report["forgotten"], report["notes"]) == ("exact", [], [])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "change",
    [
        ("loss=weights.sum()", "now=time.time()"),
        ('"weights": weights', '"weights": weights, "clock": {"began": time.time()}'),
    ],
)
def test_a_difference_that_leaves_the_weights_alone_is_a_note(tmp_path, change):
    report = verify("--", sys.executable, edited(tmp_path, NUMPY_JOB, change), tmp_path / "run")
    assert report["verdict"] == "exact" and "The weights agree" in report["notes"][0]
