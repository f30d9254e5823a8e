"""Reads a process's place in the job from its launcher's variables.

The innermost launcher counts, so torchrun under srun is torchrun. A SLURM batch script that does not call srun is one
process. Under srun, a missing RANK, MASTER_ADDR or MASTER_PORT is worked out from the job step.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dist_repro.errors import ReproError


class Launch(NamedTuple):
    launcher: str
    rank: int
    world_size: int
    local_rank: int | None

    def matches(self, rank: int, world_size: int) -> bool:
        return (self.rank, self.world_size) == (rank, world_size)


#: Launcher, then its variables for rank, size and local rank. Children inherit the variables of outer
#: launchers, as when srun starts torchrun, so the innermost comes first.
_FAMILIES = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK"),
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    # Not SLURM_NTASKS: a batch script is one process, yet sees the whole job's count there.
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def number(name: str) -> int | None:
    text = os.environ.get(name)
    if text is None:
        return None
    if not text.strip().isdecimal():
        raise ReproError(f"The variable {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)


def _started_by_lightning() -> bool:
    """Whether Lightning has started this process.

    Its first process runs the script alone up to `fit`, and so must the others. ReproCallback joins them.
    """
    return "NODE_RANK" in os.environ and any(name in sys.modules for name in ("lightning", "pytorch_lightning"))


def _local_rank(name: str) -> int | None:
    return None if os.environ.get(name, "").strip() == "-1" else number(name)  # older scripts say "none" that way


def _from_variables(families: Sequence[tuple[str, str, str, str]] = _FAMILIES) -> Launch | None:
    for index, (launcher, rank_name, size_name, local_name) in enumerate(families, 1):
        size = number(size_name)
        if size is None:
            continue
        rank = number(rank_name)
        if launcher == "torchrun" and "TORCHELASTIC_RUN_ID" not in os.environ:  # a script has set these by hand
            other = _from_variables(families[index:])
            if rank is None and other is not None and other.world_size == size:
                return other
            if other is not None and other.launcher != "srun" and other.world_size > size:
                raise ReproError(
                    f"{size_name} is {size}, but {other.launcher} has started {other.world_size} ranks. Unset "
                    f"{rank_name} and {size_name}, or set them in each process to its own place among those ranks."
                )
        if rank is None and launcher == "torchrun" and _started_by_lightning():
            return None
        if rank is None and size == 1:
            rank = 0
        if rank is None or rank >= size:
            raise ReproError(
                f"{size_name} is {size}, but {rank_name} is {'not set' if rank is None else rank}. Give each "
                f"process its own {rank_name}, counting from 0, or unset {size_name} to run alone."
            )
        if launcher == "MPICH" and local_name not in os.environ and number("SLURM_PROCID") == rank:
            continue  # srun --mpi=pmi2 sets PMI_RANK too
        return Launch(launcher, rank, size, _local_rank(local_name))
    return None


def rank_without_size() -> str | None:
    """The variable of a launcher that tells a process its rank, but not how many there are, as Cray's PALS does."""
    if "PALS_RANKID" in os.environ:
        return "PALS_RANKID"
    return "PMIX_RANK" if number("PMIX_RANK") else None


def master() -> tuple[str | None, int | None]:
    """Where rank 0 listens. What a SLURM script has left out follows from the job step."""
    host, port = os.environ.get("MASTER_ADDR"), number("MASTER_PORT")
    nodes, job, step = os.environ.get("SLURM_STEP_NODELIST"), number("SLURM_JOB_ID"), number("SLURM_STEP_ID")
    if not nodes or job is None:
        return host, port
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    # These ports lie above Lightning's own choice, and below those that the kernel gives to connections.
    return host or ("127.0.0.1" if first == nodes else first), port or 25_000 + (job * 31 + (step or 0)) % 7000


def _bad_tf_config(problem: str) -> ReproError:
    return ReproError(
        f"TF_CONFIG {problem}. Unset it, or set it to JSON such as "
        '{"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", "index": 0}}.'
    )


def _from_tf_config() -> Launch | None:
    try:
        config = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
    except ValueError as error:
        raise _bad_tf_config(f"is not JSON ({error})") from None
    if isinstance(config, dict) and not config.get("cluster"):  # TensorFlow then runs alone
        return None
    if not isinstance(config, dict) or not all(isinstance(config.get(part), dict) for part in ("cluster", "task")):
        raise _bad_tf_config("needs the objects 'cluster' and 'task'")
    if config["task"].get("type") == "master" and list(config["cluster"]) == ["master"]:
        return None
    roles, role, index = config["cluster"], config["task"].get("type"), config["task"].get("index", 0)
    for name, hosts in roles.items():
        if name not in ("chief", "worker", "evaluator"):
            raise _bad_tf_config(f"has the role {name!r}, and only 'chief' and 'worker' can train exactly")
        if not isinstance(hosts, list) or not all(isinstance(host, str) and ":" in host for host in hosts):
            raise _bad_tf_config(f"does not list host:port addresses under {name!r}")
    if role == "evaluator":
        return Launch("TF_CONFIG", 0, 1, 0)
    if role not in ("chief", "worker") or not str(index).isdecimal() or int(index) >= len(roles.get(role, ())):
        raise _bad_tf_config(f"names the task {role!r} {index!r}, which its cluster does not have")
    chiefs = len(roles.get("chief", ()))
    rank = int(index) + (chiefs if role == "worker" else 0)
    return Launch("TF_CONFIG", rank, chiefs + len(roles.get("worker", ())), None)


def detect() -> Launch | None:
    """This process's place, or None without a launcher.

    TF_CONFIG is set for one program, so it counts before any launcher but torchrun.
    """
    launch = _from_variables()
    if launch is not None and launch.launcher == "torchrun":
        return launch
    config = _from_tf_config()
    # Some clouds give every machine a TF_CONFIG of one task, whatever is launched on it.
    yields = config is not None and config.world_size == 1 and config.local_rank is None and launch is not None
    return launch if yields or config is None else config


def detect_for(backend: str) -> Launch | None:
    """What the launcher says to one backend, which a user has chosen."""
    return _from_tf_config() if backend == "tensorflow" else _from_variables()
