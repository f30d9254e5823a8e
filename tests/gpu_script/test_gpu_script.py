"""scripts/gpu with the CPU as its device, so that it still works when a card comes."""

import subprocess
import sys

import pytest

from tests.gpu.parts import PARTS, lacking
from tests.harness.processes import ROOT, forking, variables

#: Of the files that would only run a second time on a CPU, one test is enough.
REPEATS = {
    "exact": "-k 'not test_device_costs or test_the_trace_adds_under_a_call'",
    "kernels": "-k 'test_models or test_half_precision'",
    "nccl": "-k 'not test_exact or test_virtual_ranks'",
}


def gpu(folder, *arguments, **more):
    for absent in ("albumentations", "s3fs", "submitit", "webdataset"):  # as on a bare host
        (folder / f"{absent}.py").write_text("raise ImportError('not on this host')")
    command = [ROOT / "scripts" / "gpu", "--report", folder / "report.md", *arguments]
    changes = {"PYTHON": sys.executable, "PYTHONPATH": folder, "CUDA_VISIBLE_DEVICES": "", **forking(), **more}
    return subprocess.run(command, env=variables(changes), capture_output=True, text=True)


@pytest.mark.parametrize("name", PARTS)
def test_a_part_passes_and_is_reported(tmp_path, name):
    result = gpu(tmp_path, "--device", "cpu", "--brief", name, PYTEST_ADDOPTS=REPEATS.get(name))
    assert result.returncode == 0, result.stdout + result.stderr
    count = len(PARTS[name].benchmarks.split()) + bool(PARTS[name].tests)
    assert (tmp_path / "report.md").read_text().count(f"## {name}, ") == count


@pytest.mark.parametrize(
    ("about", "missing"),
    [
        ("H100 with torch 2.11.0+cu130", "torch 2.13"),
        ("H100 with torch 2.13.0", "two cards"),
        ("A, A with torch 2.14.1", None),
    ],
)
def test_a_benchmark_that_cannot_run_on_a_host_is_left_out(about, missing):
    assert lacking(["benchmarks.sharded", "--device", "cuda"], about) == missing


def test_without_a_card_it_says_so(tmp_path):
    result = gpu(tmp_path)
    assert result.returncode == 2 and "no torch that sees a CUDA device" in result.stderr
