"""The public side of our loaders. Everything else is on their `Reader`, where users do not see it."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from dist_repro.data.reader import Reader


class PassIterator:
    """One pass. It names its reader, so that `run.steps` can find our loaders inside `enumerate` and the like."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._batches = reader.read()

    def __iter__(self) -> PassIterator:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            if observer := self.reader.passes.observer:
                observer.ran_out(self.reader.passes, self)
            raise

    def reopen(self) -> None:
        """Go on as the pass that was being trained on at the save, even if no batch is asked for."""
        if inspect.getgeneratorstate(self._batches) == inspect.GEN_CREATED and not self.reader.passes.training:
            self._batches = self.reader.read(reopened=True)
            next(self._batches)

    def close(self) -> None:
        self._batches.close()


class ResumableLoader:
    """Base of the loaders that a `Run` can resume."""

    def _current_reader(self) -> Reader:
        raise NotImplementedError

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return reader_of(self).length()

    def __iter__(self) -> Iterator[Any]:
        return PassIterator(reader_of(self))

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the one that the next pass reads."""
        return reader_of(self).passes.shown_epoch

    @property
    def position(self) -> int:
        """How many batches of that epoch this rank has been given."""
        return reader_of(self).passes.taken

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Naming a resumed epoch keeps its position."""
        reader_of(self).passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return reader_of(self).state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        reader_of(self).load(state)


class FirstBatches:
    """Base of what stands for `itertools.islice(loader, limit)`."""

    loader: ResumableLoader
    limit: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(PassIterator(reader_of(self.loader)), self.limit)


def reader_of(loader: ResumableLoader) -> Reader:
    """The way in for the rest of this package."""
    return loader._current_reader()  # noqa: SLF001
