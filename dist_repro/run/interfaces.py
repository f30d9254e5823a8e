"""What the core calls without knowing it: a destination and a supervisor."""

from __future__ import annotations

import abc
import signal
from collections.abc import Collection

from dist_repro.process.steps import Observer
from dist_repro.state.agreement import Claim


class Destination(Observer, abc.ABC):
    """Holds a run's checkpoints."""

    #: For the supervisor: whether the script gets periodic saves, or writes the checkpoints by itself.
    periodic, is_the_scripts = True, False
    #: The signals on which it saves and stops.
    stop_on: Collection[signal.Signals] = ()

    def claims(self) -> list[Claim]:
        """Return its settings that must be equal on all ranks."""
        return []

    @abc.abstractmethod
    def start_fresh(self, call: str) -> None:
        """Collective: check and start a run that has not been resumed."""

    def at_head(self) -> None:
        """Collective: the loop around the steps is about to fetch an item."""

    def finish_save(self) -> None:
        """Collective: wait for a save that is being written in the background."""

    def stop_if_checking(self) -> None:
        """End the process if it has been preempted, and is only taking its check steps."""


class Supervisor(Observer):
    """Stands for whoever has launched the job in order to test it. This one stands for nobody."""

    def saved(self, steps_done: int, *, by_hand: bool) -> None:
        """A checkpoint has been made from which training can go on."""

    def training_ended(self) -> None:
        """A trainer has taken its last step."""
