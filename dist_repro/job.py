"""Who this process is: the seed and rank that `init` settled."""

from __future__ import annotations

import multiprocessing
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, Union

from dist_repro.errors import ReproError

#: What `init(deterministic=...)` takes.
Mode = Union[bool, Literal["warn"]]

#: A fact about the job's environment, or one of its inputs.
Scalar = Union[None, bool, int, float, str]


@dataclass(frozen=True)
class Job:
    """The global seed and this process's place among the ranks."""

    seed: int
    rank: int
    world_size: int
    local_rank: int
    backend: str


class InitOptions(TypedDict, total=False):
    deterministic: Mode
    per_rank: bool
    threads: int | None
    timeout: float


def _inherited() -> dict[str, Any]:
    # multiprocessing hands this dict to each child under fork, spawn and forkserver alike. Module
    # globals reach only forked children, and a fork server keeps the environment it started with.
    config: dict[str, Any] = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    return config


def publish(job: Job, launch_id: str = "") -> None:
    _inherited().update({"dist_repro": job, "dist_repro launch": launch_id})


def init_options() -> InitOptions:
    """The arguments with which `init` would set a rank up as this process is now. Child processes inherit them."""
    options: InitOptions = _inherited().setdefault("dist_repro options", {})
    return options


def launch_id() -> str:
    """A random name that the ranks of one `init` share."""
    return str(_inherited().get("dist_repro launch", ""))


def started() -> bool:
    return "dist_repro" in _inherited()


def current() -> Job:
    """What the last `init` returned. Also works in loader workers."""
    try:
        job: Job = _inherited()["dist_repro"]
    except KeyError:
        raise ReproError("dist_repro has no seed yet. Call dist_repro.init(seed) on every rank first.") from None
    return job
