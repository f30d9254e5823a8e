"""What is behind every loader of ours: a share of the data, a position in it, and passes that move that position."""

from __future__ import annotations

import abc
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from dist_repro.data.position import Pass, Place, Position
from dist_repro.data.sharding import Sharding
from dist_repro.errors import Once, ReproError
from dist_repro.job import current
from dist_repro.process.steps import BatchFingerprints

#: How many evenly spaced rows of an in-memory dataset stand for its split.
ROWS_COMPARED = 64
STATE_KEYS = frozenset({*Place._fields, "layout"})


class Batch(NamedTuple):
    value: Any
    fingerprints: BatchFingerprints


Batches = Generator[Batch, None, None]


class Reader(abc.ABC):
    #: Whether runs with the same bits have the same `state` at the same step.
    comparable = True
    #: Whether fetching uses this process's generators.
    draws_here = False

    def __init__(self, name: str, sharding: Sharding, *, shuffled: bool) -> None:
        if not isinstance(name, str):
            raise ReproError(f"name={name!r} is not a string. Name the loader as in name='train'.")
        self.name, self.sharding, self.shuffled = name, sharding, shuffled
        self.position = Position(name, shuffled=shuffled)
        self._seed = current().seed
        self._once = Once()

    @abc.abstractmethod
    def layout(self) -> dict[str, Any]:
        """Everything besides the seed that decides what a position means."""

    @abc.abstractmethod
    def length(self) -> int:
        """This rank's batches in a whole epoch."""

    @abc.abstractmethod
    def open(self) -> tuple[Pass, Batches]:
        """Begin a pass at `position.next_start()`. Nothing is fetched until the batches are asked for."""

    def read(self) -> Generator[Any, None, None]:
        """One pass, with each batch reported to the position."""
        current, batches = self.open()
        position, exhausted = self.position, False
        try:
            position.check_thread(draws_here=self.draws_here)
            with closing(batches):
                for batch in batches:
                    position.take(current, batch.fingerprints)
                    yield batch.value
                    position.check_thread(draws_here=self.draws_here)
            exhausted = True
        finally:
            position.close(current, exhausted=exhausted)

    @property
    def seed(self) -> int:
        if current().seed != self._seed:
            raise ReproError(
                f"Loader {self.name!r} was made under seed {self._seed}, and the seed is now "
                f"{current().seed}. Make the loader after dist_repro.init()."
            )
        return self._seed

    def reshard(self, sharding: Sharding) -> None:
        """For a trainer that starts its ranks after the script has made the loader."""
        self._seed, self.sharding = current().seed, sharding

    def report_padding(self, samples: int) -> None:
        if samples:
            self._once.warn(
                f"Loader {self.name!r} repeats {samples} sample(s) each epoch so that all "
                f"{self.sharding.world_size} ranks get a batch. Pass pad=False to evaluate, or drop_last=True.",
                about="padding",
            )

    def state(self) -> dict[str, Any]:
        return {**self.position.state()._asdict(), "layout": self.layout()}

    def check_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not state.keys() >= STATE_KEYS:
            raise ReproError("This is not a dist_repro loader's state. Pass what loader.state_dict() returned.")
        then, now = state["layout"], self.layout()
        changes = [f"{name} was {then.get(name)} and is {now[name]}" for name in now if then.get(name) != now[name]]
        if changes:
            raise ReproError(
                f"Loader {self.name!r} would give other batches than the one that was saved: "
                f"{'; '.join(changes)}. Change that back, or accept other results with run.resume(exact=False)."
            )

    def load(self, state: Mapping[str, Any]) -> None:
        self.check_state(state)
        self.position.load(Place(state["epoch"], state["position"], state["order"]))

    def load_approximately(self, state: Mapping[str, Any]) -> None:
        """Go on at the same number of samples into the epoch, rounded down to a batch."""
        if state["layout"] == self.layout():
            self.load(state)
            return
        then, now = ((layout["batch_size"] or 1) * layout["world_size"] for layout in (state["layout"], self.layout()))
        self.position.load(Place(state["epoch"], state["position"] * then // now))
