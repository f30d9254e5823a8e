"""A run records its config, its command line and its commit, and no secret."""

import argparse
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

from dist_repro import ReproError
from tests.harness import files
from tests.harness.cli import diff, found, here
from tests.harness.numpy_job import finish, new_run, train
from tests.harness.processes import Process, script


@dataclasses.dataclass
class Config:
    lr: float
    layers: tuple = (4, 4)


def recorded(path):
    return json.loads(here("inspect", "--json", path).output)["provenance"]


@pytest.mark.parametrize("make", [lambda lr: {"lr": lr}, lambda lr: argparse.Namespace(lr=lr), Config])
def test_a_changed_config_stops_the_run_and_never_restored(tmp_path, make):
    finish(tmp_path, 2, save_every=2, config=make(0.1))
    finish(tmp_path, 2, config=make(0.1))
    config = make(0.2)
    with pytest.raises(ReproError, match=r"config lr was 0\.1 and is 0\.2"):
        finish(tmp_path, 2, config=config)
    assert config == make(0.2)
    assert new_run(tmp_path, config=config)[0].resume(new_hyperparameters=True) == 2


def test_the_runs_own_directory_is_no_difference(tmp_path):
    finish(tmp_path / "a", 2, save_every=2, config={"out": tmp_path / "a", "hook": object()})
    (tmp_path / "a").rename(tmp_path / "b")
    assert finish(tmp_path / "b", 2, config={"out": tmp_path / "b", "hook": object()})[0] == 2


def test_diff_prefers_the_config_as_the_cause(tmp_path):
    for lr in 0.1, 0.2:
        run, state = new_run(tmp_path / str(lr), config={"optimizer": {"lr": lr}})
        train(run, state, 2, lambda step, run=run, lr=lr: run.log(lr=lr))
        run.save()
    report = diff(tmp_path / "0.1", tmp_path / "0.2")
    assert found(report)[3] == "config" and "optimizer.lr is 0.1" in report["first_difference"]["explanation"]
    assert "config optimizer.lr" in here("inspect", tmp_path / "0.1").output


def test_no_secret_is_stored(tmp_path, monkeypatch):
    arguments = "--hf-token s3cr3t --api_key=s3cr3t wandb.key=s3cr3t --url https://me:s3cr3t@host --max-tokens 512"
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments.split(), "--extra", '{"password": "s3cr3t"}'])
    names = "HF_TOKEN apiKey db_password aws_secret_access_key use_auth_token"
    config = {**dict.fromkeys(names.split(), "s3cr3t"), "hub": {"tokens": ["s3cr3t"]}, "data": "x?token=s3cr3t"}
    finish(tmp_path, 2, save_every=2, config={**config, "max_tokens": 512, "tokenizer": "gpt2", "key_size": 64})
    assert not any(b"s3cr3t" in content for content in files.contents(tmp_path).values())
    kept = recorded(tmp_path)
    assert kept["config"].items() >= {"max_tokens": 512, "tokenizer": "gpt2", "key_size": 64}.items()
    assert "--max-tokens 512" in kept["command"]["line"]


def test_the_commit_and_whether_the_tree_was_clean(tmp_path):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def launch(name):
        Process([sys.executable, file, tmp_path / name]).finish()
        return recorded(tmp_path / name)["git"]

    file = script(tmp_path, "import sys\nfrom tests.harness.numpy_job import new_run\nnew_run(sys.argv[1])[0].save()")
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Begin"]:
        git(*arguments)
    assert launch("clean") == {"commit": git("rev-parse", "HEAD"), "clean": True}
    file.write_text(file.read_text() + "\n")
    assert launch("edited")["clean"] is False


def cyclic():
    config = {}
    config["self"] = config
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("lr=0.1", "Pass a mapping"),
        (Path("a.yaml"), "Pass a mapping"),
        (cyclic(), "itself"),
        ({"x": [0] * 10**5}, "10,000"),
    ],
)
def test_a_bad_config(tmp_path, config, message):
    with pytest.raises(ReproError, match=message):
        new_run(tmp_path, config=config)
