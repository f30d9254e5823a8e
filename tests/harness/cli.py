"""Calls `dist-repro`, and makes small training scripts for it."""

import json
import subprocess
import sys
import textwrap

from typer.testing import CliRunner

from dist_repro.cli.app import app
from tests.harness.processes import DEADLINE, ROOT, variables

COMMAND = [sys.executable, "-m", "dist_repro"]

#: Without a framework, a launch takes a fraction of a second.
NUMPY_JOB = """
import os, random, sys, time
import numpy as np
import dist_repro

dist_repro.init(1)
weights = np.zeros(8)
data = np.arange(400.0).reshape(50, 8)
state = {"weights": weights}
run = dist_repro.Run(sys.argv[1], state, save_every=5)
run.resume()
for batch in run.steps(data[run.steps_done : 12]):
    weights += batch * np.random.rand(8)
    run.log(loss=weights.sum())
run.save()
"""


def edited(folder, code, *replacements):
    """A script with each (old, new) pair replaced."""
    code = textwrap.dedent(code)
    for old, new in replacements:
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    (folder / "train.py").write_text(code)
    return folder / "train.py"


def cli(*arguments, env=None):
    """In a process of its own."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=variables(env), cwd=ROOT, capture_output=True, text=True, timeout=4 * DEADLINE)


def verify(*arguments, env=None):
    """The report, which must agree with the exit status."""
    done = cli("verify", "--json", *arguments, env={"PYTHONHASHSEED": None, **(env or {})})
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == ["exact", "not exact", "could not tell"].index(report["verdict"]), done
    return report


def here(*arguments):
    """In this process, for the commands that start none."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def diff(*arguments):
    done = here("diff", "--json", *arguments)
    report = json.JSONDecoder().raw_decode(done.output[done.output.index("{") :])[0]
    assert done.exit_code == ["identical", "different", "unusable"].index(report["verdict"]), report
    return report


def found(report):
    """Where, in what and why."""
    first = report["first_difference"]
    assert first, report
    return first["step"], first["ranks"], first["what"], first["cause"]
