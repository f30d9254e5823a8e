"""The environments of scripts/test. Whatever their tests import must be installed there."""

import functools
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

TESTS = Path(__file__).resolve().parent

#: The folders mirror the package, so one may hold tests with different needs. Files with the same needs are a suite.
#: A file is in the first suite whose pattern matches its path under tests/. A star also matches slashes.
SUITES = {
    "old_trainers": "integrations/test_oldest_versions.py",
    "peers": "integrations/* */with_peers/*",
    "deepspeed": "torch/state/deepspeed_zero/*",
    "torch": "torch/* */with_torch/*",
    "tensorflow": "tensorflow/*",
    "backends": "cluster/backends/*",
    "horovod": "cluster/horovod/*",
    "launch": "cluster/launch/*",
    "slurm": "cluster/slurm/*",
    "s3": "storage/s3/*",
    "gallery": "verify/gallery/*",
    "manual": "manual/*",
    "packaging": "packaging/*",
    "gpu": "gpu/*",
    "gpu_script": "gpu_script/*",
    "core": "*",
}


class Environment(NamedTuple):
    #: Calls of the functions in scripts/environments.sh that make it, and the folder that they leave its Python in.
    recipe: str
    folder: str
    #: Names in `SUITES`.
    suites: str
    #: A program that it cannot be made without.
    needs: str = "bash"
    #: Those of its suites whose tests marked `slow` another environment runs, and slow files of which that is so.
    #: Here they run only when they are named.
    only_quick: str = ""
    spared: str = ""
    #: Patterns of the files that another environment runs whole. Here each of their tests runs on a third of its cases.
    sampled: str = ""
    #: Environments with older and newer versions. This one leaves out the tests that one of them is running.
    between: str = ""
    #: It mostly waits, for a scheduler, a server or a launcher's grace period, so it needs no core of its own.
    waits: bool = False
    #: So many processes divide its files among them.
    shards: int = 1


#: That of `scripts/test` and of plain `pytest`. It leaves out tests marked `slow`. `--all` does not need it.
QUICK = "quick"

#: The longest first, so that those that run side by side end together.
ENVIRONMENTS = {
    QUICK: Environment(
        "development",
        ".venv",
        "core torch",
        only_quick="core torch",
        spared="""
            checkpoint/with_torch/test_layouts.py run/with_torch/test_replaced_data.py
            run/with_torch/test_shared_memory.py run/with_torch/test_tensor_fields.py
            run/with_torch/test_added_attributes.py state/test_object_graphs.py state/with_torch/test_structure.py
            torch/data/test_iterables.py torch/data/test_position_model.py torch/reduction/test_sharded_default.py
            torch/state/test_sharded.py torch/test_device_costs.py
        """,
        shards=2,
    ),
    "torch": Environment("development", ".venv", "torch manual", between="oldest newest-torch"),
    "peers": Environment("development; torchvision", ".venv", "peers manual"),
    "horovod": Environment(
        "oldest",
        ".venv-oldest",
        "tensorflow backends launch horovod manual",
        "micromamba",
        spared="tensorflow/test_proof.py tensorflow/test_strategy.py",
        sampled="""
            tensorflow/data/* tensorflow/test_all_state.py tensorflow/test_hidden_state.py
            tensorflow/test_kept_values.py tensorflow/test_loops.py tensorflow/test_traced_ops.py
        """,
    ),
    "newest-torch": Environment(
        "newest_torch", ".venv-newest-torch", "torch old_trainers", "micromamba", only_quick="torch"
    ),
    "tensorflow": Environment("tensorflow", ".venv-tensorflow", "tensorflow backends launch manual"),
    "gallery": Environment(
        "development; tensorflow", ".venv", "core gallery packaging", between="oldest newest-python"
    ),
    "gpu-script": Environment("development; torchvision", ".venv", "gpu_script"),
    "oldest": Environment(
        "oldest",
        ".venv-oldest",
        "core torch",
        "micromamba",
        only_quick="torch",
        spared="""
            checkpoint/test_faults.py checkpoint/test_untrusted_files.py cli/test_commands.py diff/test_coverage.py
            run/with_torch/test_loops.py run/with_torch/test_own_checkpoints.py run/with_torch/test_replaced_data.py
            run/with_torch/test_safe_saves.py run/with_torch/test_shared_memory.py run/with_torch/test_tensor_fields.py
            state/test_object_graphs.py state/with_torch/test_structure.py torch/data/test_position_model.py
            torch/test_device_costs.py verify/test_isolation.py
        """,
        sampled="checkpoint/with_torch/test_layouts.py run/* state/* torch/data/* torch/virtual/*",
    ),
    "newest-python": Environment("newest_python", ".venv-newest-python", "core", "micromamba", shards=2),
    "deepspeed": Environment("development; deepspeed", ".venv", "deepspeed"),
    "slurm": Environment("development", ".venv", "slurm", "slurmctld", waits=True),
    "launchers": Environment("development", ".venv", "backends launch", waits=True),
    "s3": Environment("development; seaweedfs", ".venv", "s3", "micromamba", waits=True),
}


@functools.cache
def matches(file, patterns):
    path = file.resolve().relative_to(TESTS).as_posix()
    return any(fnmatchcase(path, pattern) for pattern in patterns.split())


def suite_of(file):
    return next(name for name, patterns in SUITES.items() if matches(file, patterns))


def is_foreign(name, path):
    """Whether a file or folder under tests/ has tests, and none of them is in that environment's suites."""
    files = path.rglob("test_*.py") if path.is_dir() else [path] if path.match("test_*.py") else []
    suites = {suite_of(file) for file in files}
    return bool(suites) and suites.isdisjoint(ENVIRONMENTS[name].suites.split())


def foreign_paths(name, folder=TESTS):
    """The outermost files and folders that an environment must not import, since it may lack what they need."""
    for path in folder.iterdir():
        if is_foreign(name, path):
            yield path
        elif (path / "__init__.py").exists():
            yield from foreign_paths(name, path)
