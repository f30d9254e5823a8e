"""Train straight, then killed with SIGKILL and resumed on other worker and process counts, and compare the weights."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def kill(process):
    """SIGKILL torchrun, its ranks and their loader workers. Each rank is in a process group of its own."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def train(path, *options, script="digits.py", ranks=3, kill_at=None):
    """Show the job's output as it comes, and return it. It is killed at the line that starts with `kill_at`."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    lines = []
    with subprocess.Popen(
        [*launcher, EXAMPLES / script, path, *options], stdout=subprocess.PIPE, text=True, env=environment
    ) as job:
        try:
            for line in job.stdout:
                print("   ", line, end="", flush=True)
                lines.append(line)
                if kill_at and line.startswith(kill_at):
                    print("    *** SIGKILL ***", flush=True)
                    break
            else:
                job.wait()
        finally:
            if job.poll() is None:
                kill(job)
    if job.returncode != (-signal.SIGKILL if kill_at else 0):
        sys.exit(f"The job ended with the unexpected status {job.returncode}.")
    return "".join(lines)


def field(output, name):
    return re.search(f"{name}: (.*)", output)[1]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print("1. Straight through: 3 ranks, 2 loader workers each", flush=True)
        straight = train(Path(scratch, "straight"), "--workers=2")
        print("2. The same again, killed in the middle of an epoch", flush=True)
        train(Path(scratch, "killed"), "--workers=2", kill_at="epoch 3,")
        shutil.copytree(Path(scratch, "killed"), Path(scratch, "copy"))
        print("3. Resumed, now with 1 loader worker each", flush=True)
        resumed = train(Path(scratch, "killed"), "--workers=1")
        print("4. Resumed from the same kill, now as 3 virtual ranks on 2 processes", flush=True)
        regrouped = train(Path(scratch, "copy"), "--workers=0", script="virtual_ranks.py", ranks=2)
    if "resumed at step" not in resumed or "resumed at step" not in regrouped:
        sys.exit("A job started from the beginning instead of resuming.")

    results = {"straight": straight, "killed and resumed": resumed, "on 2 processes": regrouped}
    print(f"\n{'':20}{'accuracy':10}weights (SHA-256)")
    for name, output in results.items():
        print(f"{name:20}{field(output, 'held-out accuracy'):10}{field(output, 'weights sha256')}")
    if len({field(output, "weights sha256") for output in results.values()}) != 1:
        sys.exit("\nThe weights DIFFER.")
    print("\nThe weights are equal, bit for bit.")


if __name__ == "__main__":
    main()
