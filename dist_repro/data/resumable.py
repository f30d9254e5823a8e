"""The public side of our loaders. Everything else is on their `Reader`, where users do not see it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dist_repro.data import cycling
from dist_repro.data.reader import Reader


class ResumableLoader:
    """Base of the loaders that a `Run` can resume."""

    def _current_reader(self) -> Reader:
        raise NotImplementedError

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return reader_of(self).length()

    def __iter__(self) -> Iterator[Any]:
        reader = reader_of(self)
        return cycling.watched(reader.read(), reader.position)

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the one that the next pass reads."""
        return reader_of(self).position.epoch

    @property
    def position(self) -> int:
        """How many batches of that epoch this rank has been given."""
        return reader_of(self).position.taken

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming a resumed epoch keeps its position."""
        reader_of(self).position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return reader_of(self).state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        reader_of(self).load(state)


def reader_of(loader: ResumableLoader) -> Reader:
    """The way in for the rest of this package."""
    return loader._current_reader()  # noqa: SLF001
