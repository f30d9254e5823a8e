"""scripts/test: makes each environment and runs pytest there, several side by side. It needs only Python itself."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.environments import ENVIRONMENTS, QUICK, foreign_folders

TESTS = Path(__file__).resolve().parent
FAILED, INTERRUPTED, NO_TESTS = 1, 2, 5  # as in pytest
REMEDIES = {"micromamba": "See https://mamba.readthedocs.io.", "slurmctld": "On Debian: apt install slurm-wlm munge."}
#: Two at once would write the same files of the editable install.
installing = threading.Lock()


def suited(name, arguments):
    """The arguments without paths that belong elsewhere, or None if all the paths do."""
    paths = {argument: Path(argument.partition("::")[0]).resolve() for argument in arguments}
    folders = {argument: path.relative_to(TESTS).parts[0] for argument, path in paths.items() if TESTS in path.parents}
    dropped = {argument for argument, folder in folders.items() if folder in foreign_folders(name)}
    return None if dropped and dropped == folders.keys() else [a for a in arguments if a not in dropped]


def run(name, arguments, *, live):
    environment = ENVIRONMENTS[name]
    if not shutil.which(environment.needs):
        print(f"Left out: the '{name}' tests, which need {environment.needs}. {REMEDIES[environment.needs]}")
        return FAILED if os.environ.get("CI") else NO_TESTS
    with installing:
        if subprocess.call(["bash", "-euc", f"source scripts/environments.sh; {environment.recipe}"]):
            print(f"== {name}: could not be installed")
            return FAILED
    programs = [str(TESTS.parent / folder / "bin") for folder in (environment.folder, ".venv-seaweedfs")]
    variables = {**os.environ, "TEST_ENVIRONMENT": name, "PATH": os.pathsep.join([*programs, os.environ["PATH"]])}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # the tests start hundreds of processes
    print(f"== {name}: started")
    began, command = time.monotonic(), [f"{programs[0]}/python", "-m", "pytest", *arguments]
    with tempfile.TemporaryFile("w+", errors="replace") as log:  # a pipe would wait for any process left behind
        status = subprocess.call(command, env=variables, stdout=None if live else log, stderr=subprocess.STDOUT)
        log.seek(0)
        print(f"{log.read()}== {name}: status {status} after {time.monotonic() - began:.0f} s")
    return status


def main(arguments):
    sys.stdout.reconfigure(line_buffering=True)
    everywhere = "--all" in arguments or suited(QUICK, arguments) != arguments
    arguments = [argument for argument in arguments if argument != "--all"]
    usual = [name for name in ENVIRONMENTS if name != QUICK] if everywhere else [QUICK]
    names = os.environ.get("ENVIRONMENTS", "").split() or usual
    if unknown := [name for name in names if name not in ENVIRONMENTS]:
        sys.exit(f"Unknown environment '{unknown[0]}'. Choose from: {' '.join(ENVIRONMENTS)}.")
    chosen = {name: kept for name in names if (kept := suited(name, arguments)) is not None}
    with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // 2)) as threads:
        futures = {name: threads.submit(run, name, kept, live=len(chosen) == 1) for name, kept in chosen.items()}
        try:
            statuses = {name: future.result() for name, future in futures.items()}
        except KeyboardInterrupt:  # the terminal has sent it to pytest too
            threads.shutdown(cancel_futures=True)
            return INTERRUPTED
    if failed := [name for name, status in statuses.items() if status not in (0, NO_TESTS)]:
        print(f"Failed in: {', '.join(failed)}")
        return FAILED
    return 0 if 0 in statuses.values() else NO_TESTS


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
