"""The environments of scripts/test. Whatever their tests import must be installed there."""

from pathlib import Path
from typing import NamedTuple


class Environment(NamedTuple):
    #: Calls of the functions in scripts/environments.sh that make it, and the folder that they leave its Python in.
    recipe: str
    folder: str
    #: Folders of tests/.
    tests: str
    #: A program that it cannot be made without.
    needs: str = "bash"
    #: Slow files of those folders that another environment runs. Here they run only when they are named.
    spared: str = ""
    #: Environments with older and newer versions. When they all run too, this one leaves out the tests that they share.
    between: str = ""
    #: It mostly waits, for a scheduler, a server or a launcher's grace period, so it needs no core of its own.
    waits: bool = False


_SLOW_TORCH = "torch/test_habits.py torch/test_iterables.py torch/test_launches.py torch/test_virtual.py"


#: That of `scripts/test` and of plain `pytest`. It leaves out tests marked `slow`. `--all` does not need it.
QUICK = "quick"

#: The longest first, so that those that run side by side end together.
ENVIRONMENTS = {
    QUICK: Environment("development", ".venv", "core torch"),
    "torch": Environment("development", ".venv", "torch manual", between="oldest newest-torch"),
    "horovod": Environment(
        "oldest",
        ".venv-oldest",
        "tensorflow backends launch horovod manual",
        "micromamba",
        "tensorflow/test_proof.py tensorflow/test_strategy.py",
    ),
    "tensorflow": Environment("tensorflow", ".venv-tensorflow", "tensorflow backends launch manual"),
    "peers": Environment("development", ".venv", "peers manual"),
    "oldest": Environment("oldest", ".venv-oldest", "core torch", "micromamba", _SLOW_TORCH),
    "gallery": Environment("development", ".venv", "core gallery packaging", between="oldest newest-python"),
    "newest-torch": Environment(
        "newest_torch", ".venv-newest-torch", "torch old_trainers", "micromamba", f"{_SLOW_TORCH} torch/test_faults.py"
    ),
    "gpu-script": Environment("development", ".venv", "gpu_script"),
    "newest-python": Environment("newest_python", ".venv-newest-python", "core", "micromamba"),
    "deepspeed": Environment("development; deepspeed", ".venv", "deepspeed_zero"),
    "slurm": Environment("development", ".venv", "slurm", "slurmctld", waits=True),
    "launchers": Environment("development", ".venv", "backends launch", waits=True),
    "s3": Environment("development; seaweedfs", ".venv", "s3", "micromamba", waits=True),
}


def foreign_folders(name):
    folders = {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}
    return sorted(folders - set(ENVIRONMENTS[name].tests.split()))
