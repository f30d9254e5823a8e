"""What is behind every loader of ours: a share of the data, a position in it, and passes that move that position."""

from __future__ import annotations

import abc
import sys
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any, Callable, NamedTuple, cast

from dist_repro.data.passes import Ending, History, Pass, Passes
from dist_repro.data.position import Position
from dist_repro.data.sharding import Sharding
from dist_repro.errors import Once, ReproError
from dist_repro.job import current
from dist_repro.process.frames import how_left
from dist_repro.process.steps import BatchFingerprints, Exit

#: How many evenly spaced rows of an in-memory dataset stand for its split.
ROWS_COMPARED = 64
STATE_KEYS = frozenset({"epoch", "position", "order", "layout"})


class Batch(NamedTuple):
    value: Any
    fingerprints: BatchFingerprints


Batches = Generator[Batch, None, None]


class Reader(abc.ABC):
    #: Whether runs with the same bits have the same `state` at the same step.
    comparable = True
    #: Whether fetching uses this process's generators.
    draws_here = False
    #: Whether the dataset or the sampler has taken this rank's share already.
    presharded = False

    def __init__(self, name: str, sharding: Sharding, *, shuffled: bool) -> None:
        if not isinstance(name, str):
            raise ReproError(f"name={name!r} is not a string. Name the loader as in name='train'.")
        self.name, self.sharding, self.shuffled = name, sharding, shuffled
        self.passes = Passes(name, shuffled=shuffled)
        self._seed = current().seed
        self._once = Once()
        #: Called when a pass has been opened, and nothing of it has been fetched yet.
        self.on_open: dict[str, Callable[[], None]] = {}
        #: Moves each batch to a device, as the loader that this one has replaced did.
        self.move: Callable[[Any], Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "on_open": {}}  # a copy of a loader is in no run's state

    @abc.abstractmethod
    def layout(self) -> dict[str, Any]:
        """Everything besides the seed that decides what a position means."""

    @abc.abstractmethod
    def length(self) -> int:
        """This rank's batches in a whole epoch."""

    @abc.abstractmethod
    def open(self) -> tuple[Pass, Batches]:
        """Begin a pass at `passes.next_start()`. Nothing is fetched until the batches are asked for."""

    def user_objects(self) -> dict[str, Any]:
        """By name, the dataset and whatever else of the user's decides the batches."""
        return {}

    def shares_dataset(self) -> bool:
        """Whether all ranks must have the same one."""
        return self.sharding.spans_job

    def content(self) -> str | None:
        """A fingerprint of what the dataset holds, beyond what `layout` covers. It reads no sample."""
        return None

    def notes(self) -> dict[str, Any]:
        """What an exact resume needs besides `state`."""
        return dict(self.passes.history())

    def load_notes(self, notes: Mapping[str, Any], *, same_layout: bool) -> None:
        self.passes.load_history(cast(History, notes))

    def read(self, *, reopened: bool = False) -> Generator[Any, None, None]:
        """One pass, with each batch reported to `passes`. If `reopened`, it first yields once without a batch."""
        current, batches = self.open()
        for hook in self.on_open.values():
            hook()
        passes, ending = self.passes, Ending.RAISED
        try:
            passes.check_thread(draws_here=self.draws_here)
            with closing(batches):
                if reopened:
                    passes.claim(current)
                    yield None
                for batch in batches:
                    passes.take(current, batch.fingerprints)
                    yield batch.value if self.move is None else self.move(batch.value)
                    passes.check_thread(draws_here=self.draws_here)
            ending = Ending.EXHAUSTED
        except GeneratorExit:
            ending, current.by_exception = Ending.DROPPED, how_left(sys._getframe().f_back) is not Exit.BREAK
            raise
        finally:
            passes.close(current, ending)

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
        epoch, batches, order = self.passes.position()
        return {"epoch": epoch, "position": batches, "order": order, "layout": self.layout()}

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
        self.passes.load(Position(state["epoch"], state["position"], state["order"]))

    def load_approximately(self, state: Mapping[str, Any]) -> None:
        """Go on at the same number of samples into the epoch, rounded down to a batch, in any order."""
        then, now = ((layout["batch_size"] or 1) * layout["world_size"] for layout in (state["layout"], self.layout()))
        self.passes.load(Position(state["epoch"], state["position"]).rebatched(then, now))
