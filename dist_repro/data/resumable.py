"""What every framework's loader has in common: a rank's share, a cursor, and their stored form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dist_repro.data.position import Position
from dist_repro.errors import Once, ReproError, check_integer
from dist_repro.job import current
from dist_repro.rng.keys import key

#: How many evenly spaced rows of an in-memory dataset stand for its split.
ROWS_COMPARED = 64
STATE_KEYS = frozenset({"epoch", "position", "order", "layout"})


class Source:
    """Base of the loaders that a `Run` can resume."""

    _cursor: Position
    _virtual_ranks: int | None = None
    _is_stream = False

    def _place(self, name: str, *, shuffled: bool, shard: bool, rank: int | None, world_size: int | None) -> None:
        job = current()
        if not isinstance(name, str):
            raise ReproError(f"name={name!r} is not a string. Name the loader as in name='train'.")
        if (rank is None) != (world_size is None) or (rank is not None and not shard):
            raise ReproError("Pass rank= and world_size= together, and not with shard=False.")
        self._seed = job.seed
        self._cursor = Position(name, shuffled=shuffled)
        #: Whether the data is divided among all ranks of the job, which must then agree on what it is.
        self._spans_job = shard and rank is None
        self._rank, self._world_size = (job.rank, job.world_size) if shard else (0, 1)
        self._once = Once()
        if rank is not None:
            self._rank = check_integer("rank", rank, 0)
            self._world_size = check_integer("world_size", world_size, self._rank + 1)

    def _layout(self) -> dict[str, Any]:
        """Everything besides the seed that decides what a position means."""
        raise NotImplementedError

    def _key(self, purpose: str, *indices: int) -> bytes:
        if current().seed != self._seed:
            raise ReproError(
                f"Loader {self._cursor.name!r} was made under seed {self._seed}, and the seed is now "
                f"{current().seed}. Make the loader after dist_repro.init()."
            )
        return key(self._seed, purpose, self._cursor.name, *indices)

    def _report_padding(self, samples: int) -> None:
        if samples:
            self._once.warn(
                f"Loader {self._cursor.name!r} repeats {samples} sample(s) each epoch so that all "
                f"{self._world_size} ranks get a batch. Pass pad=False to evaluate, or drop_last=True.",
                about="padding",
            )

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the one that the next pass reads."""
        return self._cursor.epoch

    @property
    def position(self) -> int:
        """How many batches of that epoch this rank has been given."""
        return self._cursor.position

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming a resumed epoch keeps its position."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return {**self._cursor.state(), "layout": self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_state(state)
        self._cursor.load(state["epoch"], state["position"], state["order"])

    def _check_state(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not state.keys() >= STATE_KEYS:
            raise ReproError("This is not a dist_repro loader's state. Pass what loader.state_dict() returned.")
        then, now = state["layout"], self._layout()
        changes = [f"{name} was {then.get(name)} and is {now[name]}" for name in now if then.get(name) != now[name]]
        if changes:
            raise ReproError(
                f"Loader {self._cursor.name!r} would give other batches than the one that was saved: "
                f"{'; '.join(changes)}. Change that back, or accept other results with run.resume(exact=False)."
            )

    def _load_approximately(self, state: Mapping[str, Any]) -> None:
        """Go on at the same number of samples into the epoch, rounded down to a batch."""
        if state["layout"] == self._layout():
            self.load_state_dict(state)
            return
        then, now = ((layout["batch_size"] or 1) * layout["world_size"] for layout in (state["layout"], self._layout()))
        self._cursor.load(state["epoch"], state["position"] * then // now, None)
