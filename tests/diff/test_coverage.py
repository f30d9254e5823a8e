"""`diff` and `replay` say what they have compared, and give no verdict on the rest."""

import json
import shutil
import sys

import pytest

from tests.harness.cli import cli, diff, edited, here
from tests.harness.processes import Process

JOB = """
import os, sys
import numpy as np
import dist_repro

dist_repro.init(1)
weights, average, spent = np.zeros(3), np.zeros(3), 0.0
run = dist_repro.Run(sys.argv[1], {"weights": weights}, save_every=10, keep=None)
run.resume()
for step in run.steps(36):
    weights -= 0.1 * (weights - np.random.rand(3))
    average += 0.5 * (weights - average)
    spent += os.getpid() / 7
    if step == 35:
        raise SystemExit
print(average, spent)
"""
LATE_RATE = ("0.1 *", "(0.1 if step < 14 else 0.2) *")
LATE_DECAY = ("0.5 *", "(0.5 if step < 14 else 0.6) *")


def train(folder, *changes):
    folder.mkdir(exist_ok=True)
    Process([sys.executable, edited(folder, JOB, *changes), folder / "run"]).finish()
    return folder / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It ends inside a step, as a crash would, so its last steps are not saved."""
    return train(tmp_path_factory.mktemp("real"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "changes", "verdict", "named"),
    [
        ("14:18", [], "exact", "the state after 20 steps"),
        ("14:18", [LATE_RATE], "not exact", "state['weights']"),
        ("14:18", [LATE_DECAY], "not exact", "the variable average"),
        ("14:18", [("steps(36)", "steps(19)")], "could not tell", "no record of"),
        ("30:32", [], "exact", "the weights after 32 steps"),
        ("32:34", [], "could not tell", "no record of"),
    ],
)
def test_replay_goes_on_until_it_has_seen_the_results(run, tmp_path, steps, changes, verdict, named):
    done = cli("replay", run, "--json", "--steps", steps, "--", sys.executable, edited(tmp_path, JOB, *changes), run)
    assert json.loads(done.stdout)["verdict"] == verdict and named in done.stdout


@pytest.mark.slow
def test_replay_meets_a_save_that_is_made_as_the_next_step_begins(tmp_path):
    block = ("run.steps(36):\n", "range(run.steps_done, 36):\n    with run.step():\n    ")
    run = train(tmp_path, block)
    for changes, verdict in [([], "exact"), ([LATE_DECAY], "not exact")]:
        script = edited(tmp_path, JOB, block, *changes)
        done = cli("replay", run, "--json", "--steps=14:18", "--", sys.executable, script, run)
        assert json.loads(done.stdout)["verdict"] == verdict


def test_diff_gives_both_lengths_and_the_steps_whose_results_it_has_not_seen(run, tmp_path):
    short = train(tmp_path, ("step == 35", "step == 17"))
    report = diff(run, short)
    assert (report["verdict"], report["lengths"]) == ("identical", [35, 17])
    assert "From step 12 on, the traces share no record of the weights" in report["notes"][0]
    assert "17 shared steps on rank 0, of 35 steps in A and 17 in B." in here("diff", run, short).output


def test_checkpoints_differ_in_what_is_outside_the_state(run, tmp_path):
    other = train(tmp_path / "other", LATE_DECAY)
    first, second = (diff(*(sorted(one.glob("checkpoints/*"))[index] for one in (run, other))) for index in (0, 1))
    assert first["verdict"] == "identical" and "these differ: the variable spent." in first["notes"][0]
    assert [value["path"] for value in second["values"]] == ["the variable average"]


def test_runs_inside_folders_are_compared_as_runs(run, tmp_path):
    shutil.copytree(run, tmp_path / "a/same")
    (tmp_path / "b").mkdir()
    train(tmp_path).rename(tmp_path / "b/same")
    (tmp_path / "b/same/model.pt").touch()
    shutil.copytree(run, tmp_path / "a/odd")
    train(tmp_path, LATE_RATE).rename(tmp_path / "b/odd")
    found = {value["path"]: value["detail"] for value in diff(tmp_path / "a", tmp_path / "b")["values"]}
    assert found["odd"] == "state['weights'] after the step, at step 19"
    assert [path for path in found if not path.startswith("odd")] == ["same/model.pt"]
