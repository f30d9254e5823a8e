"""`init`: finds the other ranks, agrees on a seed, and sets this process up."""

from __future__ import annotations

import logging
import math
import multiprocessing
import numbers
import os
import socket
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from typing import TypedDict

from dist_repro import frameworks, job
from dist_repro.cluster.backends import selection
from dist_repro.cluster.group import Cluster
from dist_repro.data import sharding
from dist_repro.errors import ReproError, name_ranks, suspicions, warn
from dist_repro.job import Job, Mode
from dist_repro.process import steps
from dist_repro.rng import derivations, global_generators, keys, split_check
from dist_repro.rng.global_generators import counters
from dist_repro.rng.set_up_draws import set_up_draws
from dist_repro.startup import determinism, unseeded
from dist_repro.startup.environments import environment

logger = logging.getLogger("dist_repro")

DEFAULT_TIMEOUT = 1800.0

_cluster: Cluster | None = None
#: Whether a trainer has called `init`, because the script had not.
_is_implicit = False


class _Proposal(TypedDict):
    seed: int | None
    host: str


class _Agreed(TypedDict):
    seed: int
    #: Whether the seed was drawn, because none was given.
    fresh: bool
    #: The ranks that passed another seed.
    overruled: list[int]
    local_ranks: list[int]
    launch_id: str


def init(
    seed: int | str | None = None,
    *,
    deterministic: Mode = True,
    backend: str = "auto",
    per_rank: bool = True,
    threads: int | None = None,
    timeout: float | timedelta = DEFAULT_TIMEOUT,
) -> Job:
    """Collective: agree on one seed, give this rank its own stream, and apply the settings.

    Args:
        seed: Any integer; rank 0's counts. Without one: `DIST_REPRO_SEED`, else a fresh one, which is logged.
        deterministic: See `set_deterministic`.
        backend: How ranks reach each other. "auto" finds out from the launcher.
        per_rank: False keeps set-up code on one stream on all ranks. Steps and workers stay per rank.
        threads: Threads for one operation. When deterministic, `OMP_NUM_THREADS` or else 1 is the default.
        timeout: Seconds that any collective call waits for the other ranks.
    """
    global _cluster, _is_implicit
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        # A spawned child is importing its parent's script. It is no rank, and the ranks do not expect it.
        job.publish(Job(_own_seed(seed) or 0, 0, 1, 0, "single"))
        return job.current()

    unseeded.note()
    _is_implicit = False
    # Settings come first, because connecting may start TensorFlow or Horovod. A bad argument is raised
    # below, where all ranks hear of it.
    with suppress(ReproError):
        determinism.configure(deterministic, determinism.choose_threads(determinism.check_mode(deterministic), threads))
    seconds = _seconds(timeout)
    _cluster = group = selection.connect(backend, seconds or DEFAULT_TIMEOUT, _cluster)

    def propose() -> _Proposal:
        if seconds is None:
            raise ReproError(f"timeout={timeout!r} is not valid. Pass a positive number of seconds.")
        determinism.choose_threads(determinism.check_mode(deterministic), threads)
        determinism.refuse_if_too_late()
        return {"seed": _own_seed(seed), "host": socket.gethostname()}

    agreed = group.agree("init()", propose, _settle)
    local_rank = agreed["local_ranks"][group.rank] if group.local_rank is None else group.local_rank
    this = Job(agreed["seed"], group.rank, group.world_size, local_rank, group.backend)

    job.publish(this, agreed["launch_id"])
    job.init_options().update({"per_rank": per_rank, "timeout": group.transport.timeout})
    if this.world_size > 1:
        split_check.clean_up_at_exit()
    counters.restart(-1)
    sharding.deal(round_robin=False)
    steps.set_current(None)
    suspicions.clear()
    global_generators.reset()
    set_up_draws.reset()
    for patch in global_generators.PATCHES.active():
        patch()
    frameworks.on_import("seed", _adopt)
    global_generators.rekey(derivations.set_up(this.seed, this.rank if per_rank else 0))
    if this.rank == 0:
        _report(this, agreed)
    return this


def _adopt(library: str) -> None:
    """For a library that is imported after `init`."""
    global_generators.join_stream(library)
    if library in frameworks.NAMES:
        global_generators.PATCHES.of(library)()


def rejoin(default_seed: int | None) -> None:
    """Collective: join the ranks that a trainer has just set up, and renew the settings in case it changed them."""
    global _is_implicit
    if not job.started() or (_is_implicit and default_seed not in (None, job.current().seed)):
        init(default_seed)
        _is_implicit = True
        return
    options = job.init_options()
    mode, threads = options["deterministic"], options["threads"]
    if _cluster is None or _cluster.pid != os.getpid() or selection.has_changed(_cluster):
        init(job.current().seed, **options)
        threads = cluster().agree("init()", determinism.threads, lambda counts: counts[0])
    determinism.configure(mode, threads)


def cluster() -> Cluster:
    """The ranks that `init` found."""
    job.current()
    if _cluster is None or _cluster.pid != os.getpid():
        raise ReproError(
            "A collective call was made in a child process, such as a loader worker. Make it in the "
            "process that called dist_repro.init(), or call init() here if this process is a rank."
        )
    check_rank()
    return _cluster


def check_rank() -> None:
    """Refuse to go on if a process group made since `init` gives this process another rank."""
    if _cluster is not None:
        selection.check_unchanged(_cluster)


def _seconds(timeout: object) -> float | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, numbers.Real) or isinstance(seconds, bool):
        return None
    return float(seconds) if 0 < float(seconds) < math.inf else None


def _own_seed(seed: object) -> int | None:
    if seed is not None:
        return keys.check_seed(seed, "The seed")
    text = os.environ.get("DIST_REPRO_SEED")
    return None if text is None else keys.check_seed(text, "DIST_REPRO_SEED")


def _settle(proposals: list[_Proposal]) -> _Agreed:
    """On rank 0: choose the seed, and number the ranks on each host."""
    seeds = [proposal["seed"] for proposal in proposals]
    given = set(seeds) - {None}
    # With init(stored_seed(path)) and no shared file system, only the checkpoint's host knows the seed.
    seed = given.pop() if len(given) == 1 else seeds[0]
    fresh = seed is None
    if seed is None:
        seed = keys.integer(os.urandom(8), 63)
    on_host: Counter[str] = Counter()
    local_ranks = []
    for proposal in proposals:
        local_ranks.append(on_host[proposal["host"]])
        on_host[proposal["host"]] += 1
    overruled = [rank for rank, other in enumerate(seeds) if other not in (None, seed)]
    launch_id = os.urandom(8).hex()
    return {"seed": seed, "fresh": fresh, "overruled": overruled, "local_ranks": local_ranks, "launch_id": launch_id}


def _report(this: Job, agreed: _Agreed) -> None:
    # A drawn seed is needed to repeat the run, so it shows even where logging is not set up.
    level = logging.WARNING if agreed["fresh"] else logging.INFO
    if logger.isEnabledFor(level):
        logger.log(
            level,
            "dist_repro: seed %d%s, world size %d, backend %s; %s",
            this.seed,
            " (newly drawn: pass it to init() to repeat this run)" if agreed["fresh"] else "",
            this.world_size,
            this.backend,
            ", ".join(f"{name}={value}" for name, value in environment().items() if value is not None),
        )
    if agreed["overruled"]:
        warn(
            f"All ranks use rank 0's seed {this.seed}, although {name_ranks(agreed['overruled'])} passed "
            "another. Pass one seed everywhere: init() derives each rank's stream from it."
        )
