"""Puts a run together. Every run is made here, whoever drives it and wherever its checkpoints go."""

from __future__ import annotations

from typing import Callable, TypeVar

from dist_repro.process import overrides
from dist_repro.run.core import RunCore
from dist_repro.run.interfaces import Destination, Supervisor
from dist_repro.startup.initialization import cluster
from dist_repro.state import agreement

D = TypeVar("D", bound=Destination)


def assemble(call: str, make: Callable[[], tuple[RunCore, D]]) -> D:
    """Collective: connect the core and the destination that `make` returns. If that raises on one rank, all raise.

    The core lives as long as the destination.
    """
    made: list[D] = []

    def set_up() -> list[agreement.Claim]:
        core, destination = make()
        made.append(destination)
        core.connect(destination, _supervisor(core, destination))
        return [
            agreement.Claim("virtual ranks", core.registry.virtual_ranks),
            agreement.Claim("pin", bool(core.options.pin)),
            agreement.Claim("whether to keep a trace", core.tracer.enabled),
            *destination.claims(),
        ]

    agreement.require(cluster(), call, set_up)
    return made.pop()


def _supervisor(core: RunCore, destination: Destination) -> Supervisor:
    if overrides.current() is None:
        return Supervisor()
    from dist_repro.verify.inside.agent import Agent

    return Agent(core, destination)
