"""What a backend provides, and the backend for one process."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Callable, Protocol

from dist_repro.errors import ReproError, name_ranks
from dist_repro.process.memory import Data

#: Seconds that the living get to arrive, or to read a verdict, once the outcome is known.
GRACE = 2.0


class SideChannel(Protocol):
    """Short messages between rank 0 and the others, for use by one thread while the main one does anything else."""

    def send(self, text: str) -> None:
        """From rank 0 to all others, or from another to rank 0. It does not wait for them."""

    def receive(self) -> list[str]:
        """What has come since the last call, each sender's in order."""

    def before_closing(self, callback: Callable[[], None]) -> None:
        """Call back if the program itself shuts the library down."""


class Transport:
    """The base of every backend. The first three methods are required."""

    rank: int
    world_size: int
    #: Seconds to wait for other ranks.
    timeout: float

    def barrier(self, call: str) -> None:
        """Wait until all ranks are here, or raise `ReproError` on all that are."""
        raise NotImplementedError

    def gather(self, data: Data) -> list[Data]:
        """Every rank's bytes on rank 0, and an empty list elsewhere."""
        raise NotImplementedError

    def broadcast(self, data: Data, root: int) -> Data:
        raise NotImplementedError

    def side_channel(self) -> SideChannel | None:
        """None if the backend cannot provide one. It is asked once."""
        return None

    def abort(self) -> None:
        """This process is dying of an exception: keep the others from waiting for it."""

    def is_open(self) -> bool:
        """False once the program has shut the library down."""
        return True

    def close(self) -> None:
        """Shut down at exit, unless the library does that by itself."""


class Alone(Transport):
    rank = 0
    world_size = 1
    timeout = 0.0

    def barrier(self, call: str) -> None:
        """There is nobody to wait for."""

    def gather(self, data: Data) -> list[Data]:
        return [data]

    def broadcast(self, data: Data, root: int) -> Data:
        return data


def absence(call: str, ranks: Iterable[int] | None, why: str) -> str:
    who = "at least one" if ranks is None else name_ranks(ranks)
    return (
        f"{call} needs every rank, but {who} did not arrive {why}. Call it on all ranks, "
        "not under `if rank == 0`. If a rank failed, see its log; if it is only slow, raise init(timeout=...)."
    )


def lost(error: BaseException) -> ReproError:
    return ReproError(
        f"The connection to another rank was lost ({(str(error) or repr(error)).splitlines()[0]}). That rank has "
        "probably ended: see its log, then start the job again."
    )
