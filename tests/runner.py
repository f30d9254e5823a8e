"""scripts/test: makes each environment and runs pytest there, several side by side. It needs only Python itself."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.environments import ENVIRONMENTS, QUICK, TESTS, is_foreign

FAILED, INTERRUPTED, NO_TESTS = 1, 2, 5  # as in pytest
REMEDIES = {"micromamba": "See https://mamba.readthedocs.io.", "slurmctld": "On Debian: apt install slurm-wlm munge."}


def suited(name, arguments):
    """The arguments without paths that belong elsewhere, or None if all the paths do."""
    paths = {argument: Path(argument.partition("::")[0]).resolve() for argument in arguments}
    tests = {argument: path for argument, path in paths.items() if TESTS in path.parents}
    dropped = {argument for argument, path in tests.items() if is_foreign(name, path)}
    return None if dropped and dropped == tests.keys() else [a for a in arguments if a not in dropped]


def install(name):
    """None, or the status to end with."""
    environment = ENVIRONMENTS[name]
    if not shutil.which(environment.needs):
        print(f"Left out: the '{name}' tests, which need {environment.needs}. {REMEDIES[environment.needs]}")
        return FAILED if os.environ.get("CI") else NO_TESTS
    if subprocess.call(["bash", "-euc", f"source scripts/environments.sh; {environment.recipe}"]):
        print(f"== {name}: could not be installed")
        return FAILED
    return None


def run(name, shard, arguments, installation, company, *, is_alone):
    if status := installation.result():
        return status
    environment = ENVIRONMENTS[name]
    programs = [str(TESTS.parent / folder / "bin") for folder in (environment.folder, ".venv-seaweedfs")]
    variables = {**os.environ, "TEST_ENVIRONMENT": name, "PATH": os.pathsep.join([*programs, os.environ["PATH"]])}
    variables["TEST_COMPANY"] = " ".join(other for other in company if shutil.which(ENVIRONMENTS[other].needs))
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # the tests start hundreds of processes
    variables["TEST_SHARD"] = shard
    variables.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="1")  # or its helpers import torch too
    name += f" {shard}" if shard != "0/1" else ""
    print(f"== {name}: started")
    began, command = time.monotonic(), [f"{programs[0]}/python", "-m", "pytest", *arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as log:  # a pipe would wait for any process left behind
        output = None if is_alone else log
        status = subprocess.call(command, env=variables, stdout=output, stderr=subprocess.STDOUT)
        log.seek(0)
        print(f"{log.read()}== {name}: status {status} after {time.monotonic() - began:.0f} s")
    return status


def run_all(chosen, *, is_whole):
    """The status of each shard. Environments are made ahead of their turn. Only a whole one is worth dividing."""
    installer = ThreadPoolExecutor(1)  # two at once would write the same files of the editable install
    busy, waiting = ThreadPoolExecutor(max(3, (os.cpu_count() or 1) // 2)), ThreadPoolExecutor(1)
    try:
        futures = []
        for name, arguments in chosen.items():
            environment, installation = ENVIRONMENTS[name], installer.submit(install, name)
            lane, shards = waiting if environment.waits else busy, environment.shards if is_whole else 1
            start = partial(lane.submit, run, name, is_alone=len(chosen) == shards == 1)
            futures += [(name, start(f"{n}/{shards}", arguments, installation, chosen)) for n in range(shards)]
        return [(name, future.result()) for name, future in futures]
    finally:
        for threads in (installer, busy, waiting):
            threads.shutdown(wait=False, cancel_futures=True)


def main(arguments):
    sys.stdout.reconfigure(line_buffering=True)
    # With more ranks than cores, a thread that wakes preempts the one whose lock it then spins on.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    everywhere = "--all" in arguments or suited(QUICK, arguments) != arguments
    arguments = [argument for argument in arguments if argument != "--all"]
    usual = [name for name in ENVIRONMENTS if name != QUICK] if everywhere else [QUICK]
    names = os.environ.get("ENVIRONMENTS", "").split() or usual
    if unknown := [name for name in names if name not in ENVIRONMENTS]:
        sys.exit(f"Unknown environment '{unknown[0]}'. Choose from: {' '.join(ENVIRONMENTS)}.")
    chosen = {name: kept for name in names if (kept := suited(name, arguments)) is not None}
    try:
        statuses = run_all(chosen, is_whole=not arguments)
    except KeyboardInterrupt:  # the terminal has sent it to pytest too
        return INTERRUPTED
    if failed := {name: status for name, status in statuses if status not in (0, NO_TESTS)}:
        print(f"Failed in: {', '.join(failed)}")
        return FAILED
    return 0 if any(status == 0 for _, status in statuses) else NO_TESTS


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
