"""Reads a process's place in the job from its launcher's variables."""

from __future__ import annotations

import json
import os
import sys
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
    """Its first process runs the script alone up to `fit`, and so must the others. ReproCallback joins them."""
    return "NODE_RANK" in os.environ and any(name in sys.modules for name in ("lightning", "pytorch_lightning"))


def _from_variables() -> Launch | None:
    for launcher, rank_name, size_name, local_name in _FAMILIES:
        size = number(size_name)
        if size is None:
            continue
        rank = number(rank_name)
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
        return Launch(launcher, rank, size, number(local_name))
    return None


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
    if config == {}:
        return None
    if not isinstance(config, dict) or not all(isinstance(config.get(part), dict) for part in ("cluster", "task")):
        raise _bad_tf_config("needs the objects 'cluster' and 'task'")
    roles, role, index = config["cluster"], config["task"].get("type"), config["task"].get("index", 0)
    for name, hosts in roles.items():
        if name not in ("chief", "worker", "evaluator"):
            raise _bad_tf_config(f"has the role {name!r}, and only 'chief' and 'worker' can train exactly")
        if not isinstance(hosts, list) or not all(isinstance(host, str) and ":" in host for host in hosts):
            raise _bad_tf_config(f"does not list host:port addresses under {name!r}")
    if role == "evaluator":
        return Launch("TF_CONFIG", 0, 1, None)
    if role not in ("chief", "worker") or not str(index).isdecimal() or int(index) >= len(roles.get(role, ())):
        raise _bad_tf_config(f"names the task {role!r} {index!r}, which its cluster does not have")
    chiefs = len(roles.get("chief", ()))
    rank = int(index) + (chiefs if role == "worker" else 0)
    return Launch("TF_CONFIG", rank, chiefs + len(roles.get("worker", ())), None)


def detect() -> Launch | None:
    """TF_CONFIG is set for one program, so it counts before any launcher but torchrun."""
    launch = _from_variables()
    if launch is not None and launch.launcher == "torchrun":
        return launch
    return _from_tf_config() or launch


def detect_for(backend: str) -> Launch | None:
    """What the launcher says to one backend, which a user has chosen."""
    return _from_tf_config() if backend == "tensorflow" else _from_variables()
