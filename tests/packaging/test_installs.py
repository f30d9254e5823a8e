"""The package, installed outside the checkout from a wheel and from a git URL."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.harness.cli import NUMPY_JOB
from tests.harness.processes import ROOT, Process
from tests.manual.pages import blocks

OUTSIDE = {"PYTHONPATH": None}
#: It does not import dist_repro, so only the installed package's own start-up hook can watch it.
STOCK = """
import os, sys, torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
path, start = os.path.join(sys.argv[1], "last.pt"), 0
if os.path.exists(path):
    start, weights = torch.load(path)
    model.load_state_dict(weights)
for step in range(start, 6):
    optimizer.zero_grad()
    model(torch.full((2, 4), step / 6)).square().mean().backward()
    optimizer.step()
    torch.save((step + 1, model.state_dict()), path)
"""


def sources():
    listing = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True)
    return [name for name in listing.split("\0") if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it is now, committed elsewhere, so that no build leaves anything in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    for name in sources():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--message=test"]):
        Process([*git, *command], cwd=folder).finish()
    return folder


class Installation:
    def __init__(self, folder):
        self.folder = folder
        self.finish(sys.executable, "-m", "venv", "--without-pip", "venv")
        self.python, self.command = folder / "venv/bin/python", folder / "venv/bin/dist-repro"
        self.packages = next(folder.glob("venv/lib/*/site-packages"))

    def finish(self, *command, **variables):
        return Process(command, {**OUTSIDE, **variables}, self.folder).finish()

    def pip(self, *arguments):
        return self.finish(sys.executable, "-m", "pip", "--python", self.python, "--quiet", *arguments)

    def lend(self, environment):
        """The frameworks come from the tests' own environments, which spares installing them again."""
        (self.packages / "lent.pth").write_text(str(next((ROOT / environment).glob("lib/*/site-packages"))))
        home = self.finish(self.python, "-c", "import dist_repro; print(dist_repro.__file__)")
        assert self.packages in Path(home.strip()).parents

    def run_the_readme(self):
        pytorch, trainer, keras = blocks("README", "python")
        for environment, examples in ((".venv-tensorflow", [keras]), (".venv", [trainer, pytorch])):
            self.lend(environment)
            for example in examples:
                (self.folder / "train.py").write_text(example)
                assert re.search(r"^sum of weights: -?\d", self.finish(self.python, "train.py"), re.MULTILINE)
        assert "step-000000001000" in self.finish(self.command, "inspect", "--json", "runs/torch")

    def verify(self, *arguments):
        report = self.finish(self.command, "verify", "--json", *arguments)
        assert json.JSONDecoder().raw_decode(report[report.index("{") :])[0]["verdict"] == "exact"

    def watch_an_unchanged_script(self):
        (self.folder / "stock.py").write_text(STOCK)
        self.verify("--steps=4", "--kill-at=2", "--", self.python, "stock.py", "{dir}")


def test_a_wheel(repository, tmp_path):
    here = Installation(tmp_path)
    here.finish(sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", repository)
    (wheel,) = tmp_path.glob("dist_repro-*-py3-none-any.whl")
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == {name for name in sources() if name.startswith("dist_repro/")}

    here.pip("install", wheel)
    installed = {path.name.partition("-")[0].lower() for path in here.packages.glob("*.dist-info")}
    assert "numpy" in installed and not installed & {"torch", "tensorflow", "keras", "mpi4py", "horovod"}
    (tmp_path / "train.py").write_text(NUMPY_JOB)
    here.verify("--", here.python, "train.py", "numpy-run")
    here.run_the_readme()
    here.watch_an_unchanged_script()


def test_a_git_url(repository, tmp_path):
    here = Installation(tmp_path)
    here.pip("install", "--no-deps", f"git+{repository.as_uri()}")
    here.run_the_readme()
    here.watch_an_unchanged_script()
