"""The whole scripts of the README and the tutorial run as they are pasted, and the README's resume exactly."""

import contextlib
import importlib
import io
import os
import re
import runpy
import signal
import sys

import pytest

from tests.conftest import ENVIRONMENT
from tests.harness import legs
from tests.harness.pool import Pool
from tests.harness.processes import Process, forking, script, torchrun
from tests.manual.pages import blocks

PYTORCH, TRAINER, KERAS = blocks("README", "python")
#: What each environment's scripts spend their time importing.
LIBRARY = {"torch": "torch._dynamo", "peers": "transformers.trainer"}.get(ENVIRONMENT, "tensorflow.keras")


@pytest.fixture(scope="module")
def start():
    """Run a script in a process of its own, which is forked from one that has only imported the library."""
    parent = Pool(lambda: [sys.executable], 1, lambda: importlib.import_module(LIBRARY) and 0)
    yield lambda *args, **kwargs: parent.run(lambda: legs.launch(1, run_script, *args, **kwargs))[0][0]
    parent.close()


def run_script(folder, code, *arguments, killed_at=None):
    """Return its last line, its model's bytes and the steps that it has saved. It dies in the save of `killed_at`."""
    saved = []

    def note_save(event, details):
        match = event in ("os.mkdir", "os.rename") and re.search(r"(?:/step|/checkpoint)-(\d+)'", repr(details))
        if match:
            saved.append(int(match[1]))
            if saved[-1] == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)

    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    sys.argv = [str(script(folder, code)), *arguments]
    sys.addaudithook(note_save)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        model = runpy.run_path(sys.argv[0], run_name="__main__")["model"]
    weights = model.get_weights() if hasattr(model, "get_weights") else [p.detach().numpy() for p in model.parameters()]
    return output.getvalue().splitlines()[-1:], [one.tobytes() for one in weights], saved


@pytest.mark.parametrize(
    ("code", "second_save"),
    [
        pytest.param(PYTORCH, 200, id="pytorch", marks=pytest.mark.only_in("torch")),
        pytest.param(TRAINER, 160, id="trainer", marks=pytest.mark.only_in("peers")),
        pytest.param(KERAS, 160, id="keras", marks=pytest.mark.only_in("tensorflow", "horovod")),
    ],
)
def test_a_script_of_the_readme_resumes_exactly(start, tmp_path, code, second_save):
    unbroken = start(tmp_path / "unbroken", code)
    killed = start(tmp_path / "killed", code, killed_at=second_save)
    resumed = start(tmp_path / "killed", code)
    outcomes = [(leg.status, leg.error, leg.warnings) for leg in (unbroken, killed, resumed)]
    assert outcomes == [(0, "", ()), (-signal.SIGKILL, "", ()), (0, "", ())]
    (line,), weights, saved = resumed.value
    assert line.startswith("sum of weights") and ([line], weights) == unbroken.value[:2]
    assert saved[0] == second_save > unbroken.value[2][0], "it has started again from the beginning"


@pytest.mark.only_in("torch")
def test_the_first_script_runs_under_torchrun(tmp_path):
    output = Process([*torchrun(3), script(tmp_path, PYTORCH)], forking(), cwd=tmp_path).finish()
    sums = re.findall(r"sum of weights:\s*(-?\d+\.\d+)", output)
    assert sums and len(set(sums)) == 1 and "ReproWarning" not in output


@pytest.mark.only_in("torch")
@pytest.mark.parametrize("number", [0, 1])
def test_a_script_of_the_tutorial_runs_and_runs_again(start, tmp_path, number):
    """tests/verify/gallery/test_tutorial.py has the verdicts on them."""
    for _ in range(2):
        leg = start(tmp_path, blocks("start", "python")[number], "out")
        assert (leg.status, leg.error, leg.warnings) == (0, "", ())
        assert (tmp_path / "out/last.pt").exists()


@pytest.mark.only_in("tensorflow")
def test_the_script_of_the_tensorflow_page_resumes_exactly(start, tmp_path):
    code = blocks("tensorflow", "python")[0]
    unbroken = start(tmp_path / "unbroken", code)
    assert start(tmp_path / "killed", code, killed_at=40).status == -signal.SIGKILL
    resumed = start(tmp_path / "killed", code)
    assert (resumed.status, resumed.warnings, resumed.value[:2]) == (0, (), unbroken.value[:2])
    assert resumed.value[2][0] == 40
