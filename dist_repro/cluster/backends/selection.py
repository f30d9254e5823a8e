"""Chooses the backend that fits how this process was started."""

from __future__ import annotations

import atexit
import importlib.util
import os
import sys
from types import TracebackType

from dist_repro.cluster import launchers
from dist_repro.cluster.backends import horovod
from dist_repro.cluster.group import Cluster
from dist_repro.cluster.launchers import Launch
from dist_repro.cluster.transport import Alone, Transport
from dist_repro.errors import ReproError, missing_extra

#: Each backend, with the module that it needs. The extra that installs that has the backend's name.
_NEEDS = {"torch": "torch", "mpi": "mpi4py", "horovod": "horovod", "tensorflow": "tensorflow"}
NAMES = ("auto", "single", *_NEEDS)

_ALONE = Launch("no launcher", 0, 1, 0)


def _imported(module: str) -> bool:
    return sys.modules.get(module) is not None


def _installed(module: str) -> bool:
    return _imported(module) or (module not in sys.modules and importlib.util.find_spec(module) is not None)


def _live_groups() -> dict[str, Launch]:
    """The groups that the program has set up itself, by backend. Nothing is imported to find them."""
    groups = {}
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        groups["torch"] = Launch("torch.distributed", distributed.get_rank(), distributed.get_world_size(), None)
    if (hvd := horovod.live()) is not None:
        groups["horovod"] = Launch("Horovod", hvd.rank(), hvd.size(), hvd.local_rank())
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        groups["mpi"] = Launch("mpi4py", mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size(), None)
    # A group of one may be a library's default, beside a job that is held together by something else.
    return {name: group for name, group in groups.items() if group.world_size > 1}


def _guess(launch: Launch) -> str:
    if launch is _ALONE and (variable := launchers.rank_without_size()):
        if _installed("mpi4py"):
            return "mpi"
        raise ReproError(
            f"{variable} is set, but the launcher does not say how many ranks there are. Install mpi4py, or set RANK, "
            "WORLD_SIZE, MASTER_ADDR and MASTER_PORT. If the processes are separate runs, pass init(backend='single')."
        )
    if launch.world_size == 1:
        return "single"
    if fixed := {"torchrun": "torch", "TF_CONFIG": "tensorflow", "horovodrun": "horovod"}.get(launch.launcher):
        return fixed
    # mpirun and srun start programs of any kind, so go by what this one has imported or prepared.
    over_mpi = _imported("mpi4py") or _imported("horovod")
    if not over_mpi and "MASTER_ADDR" in os.environ and _installed("torch"):
        return "torch"
    # srun connects MPI's ranks only with --mpi=..., which sets one of these variables.
    connects_mpi = {"PMI_RANK", "PMIX_RANK"} & os.environ.keys() and (_installed("mpi4py") or _installed("horovod"))
    if not (over_mpi or connects_mpi) and launch.launcher == "srun" and launchers.master()[0] and _installed("torch"):
        return "torch"
    # MPI comes before Horovod, so that hvd.init() and its arguments stay the user's.
    for name in ("mpi", "horovod"):
        if _installed(_NEEDS[name]):
            return name
    raise ReproError(
        f"{launch.launcher} announces {launch.world_size} ranks, but they have no way to reach each other. "
        "Install mpi4py (`pip install '.[mpi]'` in a checkout of dist_repro), or set MASTER_ADDR and MASTER_PORT "
        "for torch.distributed. If the processes are separate runs, pass init(backend='single')."
    )


def _choose(backend: str) -> tuple[str, Launch]:
    """The backend, and this process's place.

    A group that is set up already decides, and the launcher adds the local rank.
    """
    if backend == "single":
        return backend, _ALONE
    live = _live_groups()
    launch = (launchers.detect() if backend == "auto" else launchers.detect_for(backend)) or _ALONE
    if backend == "auto":
        backend = next(iter(live), None) or _guess(launch)
    place = live.get(backend, launch)
    if place.local_rank is None and launch.matches(place.rank, place.world_size):
        place = place._replace(local_rank=launch.local_rank)
    return backend, place


def _open(backend: str, place: Launch, timeout: float) -> Transport:
    if backend in _NEEDS and not _installed(_NEEDS[backend]):
        raise missing_extra(f"The {backend} backend (under {place.launcher})", _NEEDS[backend], backend)
    # MPI and Horovod are asked even for one rank: they may know a launcher that we do not.
    if backend == "mpi":
        from dist_repro.cluster.backends.mpi import MpiTransport

        return MpiTransport(timeout)
    if backend == "horovod":
        return horovod.HorovodTransport(timeout)
    if place.world_size == 1:
        launch = None if backend == "single" else launchers.detect()
        if launch is not None and launch.world_size > 1:
            raise ReproError(
                f"{launch.launcher} announces {launch.world_size} ranks, which backend={backend!r} cannot join. "
                "Leave backend out, or start the job in that backend's own way."
            )
        return Alone()
    if backend == "tensorflow":
        from dist_repro.cluster.backends.tf_distribute import StrategyTransport

        return StrategyTransport(place, timeout)
    from dist_repro.cluster.backends.torch_distributed import TorchTransport

    return TorchTransport(place, timeout)


def connect(backend: str, timeout: float, previous: Cluster | None) -> Cluster:
    """Reach the other ranks, keeping the connection of an earlier `init` if it still fits."""
    if backend not in NAMES:
        raise ReproError(f"backend={backend!r} is unknown. Pass one of {', '.join(map(repr, NAMES))}.")
    name, place = _choose(backend)
    fits = previous and previous.pid == os.getpid() and place.matches(previous.rank, previous.world_size)
    if previous and fits and previous.backend == name:
        cluster = previous
    else:
        transport = _open(name, place, timeout)
        if place.world_size > 1 and not place.matches(transport.rank, transport.world_size):
            raise ReproError(
                f"{place.launcher} announces rank {place.rank} of {place.world_size}, but the {name} backend sees "
                f"rank {transport.rank} of {transport.world_size}. Start the job with the mpirun of the MPI that "
                "is installed here, or with srun --mpi=..., or set MASTER_ADDR and MASTER_PORT for "
                "torch.distributed."
            )
        cluster = Cluster(name, transport, place.local_rank if transport.world_size == place.world_size else None)
        _tie_to_process(cluster)
    cluster.transport.timeout = timeout
    cluster.guessed = backend == "auto"
    return cluster


def _tie_to_process(cluster: Cluster) -> None:
    """Close the transport at exit, and let an uncaught exception end the job instead of hanging it."""
    if cluster.world_size == 1:
        return
    report = sys.excepthook

    def report_and_abort(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        report(kind, error, traceback)
        if cluster.pid == os.getpid() and not hasattr(sys, "ps1"):
            sys.stdout.flush()
            sys.stderr.flush()
            cluster.transport.abort()

    sys.excepthook = report_and_abort
    atexit.register(lambda: cluster.transport.close() if cluster.pid == os.getpid() else None)


def has_changed(cluster: Cluster) -> bool:
    live = next(iter(_live_groups().values()), None)
    return live is not None and not live.matches(cluster.rank, cluster.world_size)


def check_unchanged(cluster: Cluster) -> None:
    """Refuse to go on as copies of rank 0 when a group made after `init` shows that there are more ranks."""
    if cluster.guessed and has_changed(cluster):
        live = next(iter(_live_groups().values()))
        raise ReproError(
            f"dist_repro.init() found rank {cluster.rank} of {cluster.world_size}, but {live.launcher} now "
            f"says rank {live.rank} of {live.world_size}. Call dist_repro.init() after setting that up, or "
            "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT first."
        )
