"""Runs tests and benchmarks on this host's cards, in parts that each end within 8 minutes, the most important first.

It installs nothing. It needs torch, pytest, hypothesis, cloudpickle, safetensors and the packages that dist_repro
itself needs. A test or benchmark is reported as not covered if it needs a newer torch, or if Lightning, transformers,
accelerate or torchvision is missing.
"""

import argparse
import importlib.util
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.harness.processes import Process

#: Seconds for a part, after which it is stopped and reported as it stands.
LIMIT = 450
_NEEDED = ["pytest", "hypothesis", "cloudpickle", "safetensors", "fsspec", "rich", "threadpoolctl", "typer", "xxhash"]
_ABOUT = """
import platform, torch
cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(", ".join(cards) or "no card", "with torch", torch.__version__, "and Python", platform.python_version())
"""


class Part(NamedTuple):
    tests: str = ""
    benchmarks: str = ""
    backend: str = "gloo"


PARTS = {
    "exact": Part("gpu/test_exact.py gpu/test_start.py gpu/test_streams.py torch/test_device_costs.py"),
    "kernels": Part("torch/kernels/test_forms.py torch/kernels/test_registration.py gpu/test_models.py", "ops"),
    "nccl": Part("gpu/test_exact.py gpu/test_sharded.py", backend="nccl"),
    "features": Part("gpu/test_features.py gpu/test_graphs.py gpu/test_trainers.py"),
    "costs": Part(benchmarks="checkpoint step tiny_tensors epoch kernels"),
    "scaling": Part(benchmarks="ddp virtual sharded reduction"),
}
#: Enough to see that a benchmark runs.
_BRIEF = {"checkpoint": ["--megabytes", "8"], "ops": ["--small"], "reduction": ["--megabytes", "1"]}


def lacking(command, about):
    """What this host lacks for a benchmark, if anything. Tests skip by themselves."""
    if command[0] == "benchmarks.step" and not importlib.util.find_spec("lightning"):
        return "Lightning"
    if command[0] == "benchmarks.sharded":
        if tuple(map(int, re.search(r"torch (\d+)\.(\d+)", about).groups())) < (2, 13):
            return "torch 2.13"
        if "cuda" in command and ", " not in about:
            return "two cards"
    return None


def commands(part, device, brief):
    if part.tests:
        files = [f"tests/{name}" for name in part.tests.split()]
        yield ["pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *files]
    for name in part.benchmarks.split():
        yield [f"benchmarks.{name}", "--device", device, *(["--rounds", "2", *_BRIEF.get(name, [])] if brief else [])]


def run(command, variables, deadline):
    """Its verdict and its output."""
    process = Process([sys.executable, "-u", "-m", *command], variables)
    try:
        status = process.popen.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        status = None
    finally:
        process.kill()
    verdict = {0: "passed", None: "stopped at the time limit"}.get(status, "failed")
    return verdict + ", but not all is covered" * ("SKIPPED" in process.output), process.output


def main():
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {' '.join(PARTS)} (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu checks this script itself")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="each part is added to this file")
    parser.add_argument("--brief", action="store_true", help="run the benchmarks too briefly to measure anything")
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"There is no part {min(unknown)}. Choose from: {' '.join(PARTS)}.")
    about = subprocess.run([sys.executable, "-c", _ABOUT], stdout=subprocess.PIPE, text=True).stdout.strip()
    if not about or (args.device == "cuda" and about.startswith("no card")):
        parser.error(f"{sys.executable} has no torch that sees a CUDA device. Set PYTHON to one that has.")
    if missing := [name for name in _NEEDED if not importlib.util.find_spec(name)]:
        parser.error(f"{sys.executable} lacks some packages. Install them: pip install {' '.join(missing)}")

    verdicts = []
    for name in args.parts or PARTS:
        part, deadline = PARTS[name], time.monotonic() + LIMIT
        variables = {"TEST_DEVICE": args.device, "TEST_BACKEND": part.backend, "TEST_ENVIRONMENT": "torch"}
        for command in commands(part, args.device, args.brief):
            began = time.monotonic()
            if missing := lacking(command, about):
                verdict, output = "not covered", f"It needs {missing}."
            else:
                verdict, output = run(command, {**variables, "TEST_DEADLINE": 150}, deadline)
            title = f"{name}, {command[0]}: {verdict} after {time.monotonic() - began:.0f} s"
            section = f"## {title}\n\nOn {args.device}: {about}.\n\n```\n{output}\n```\n\n"
            with args.report.open("a", encoding="utf-8") as report:
                report.write(section)
            print(section, flush=True)
            verdicts.append((title, verdict.startswith(("passed", "not covered"))))
    print(*(title for title, _ in verdicts), f"The report is in {args.report}.", sep="\n")
    return not all(passed for _, passed in verdicts)


if __name__ == "__main__":
    sys.exit(main())
