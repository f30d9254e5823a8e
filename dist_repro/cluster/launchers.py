"""Reads a process's place in the job from its launcher's variables."""

from __future__ import annotations

import os
from typing import NamedTuple

from dist_repro.errors import ReproError


class Launch(NamedTuple):
    launcher: str
    rank: int
    world_size: int
    local_rank: int | None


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


def detect() -> Launch | None:
    for launcher, rank_name, size_name, local_name in _FAMILIES:
        size = number(size_name)
        if size is None:
            continue
        rank = number(rank_name)
        if rank is None and size == 1:
            rank = 0
        if rank is None or rank >= size:
            raise ReproError(
                f"{size_name} is {size}, but {rank_name} is {'not set' if rank is None else rank}. Give each "
                f"process its own {rank_name}, counting from 0, or unset {size_name} to run alone."
            )
        return Launch(launcher, rank, size, number(local_name))
    return None
