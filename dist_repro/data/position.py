"""Where a loader stands in its data."""

from __future__ import annotations

from typing import Any, NamedTuple


class Position(NamedTuple):
    """The point at which a pass begins. It is all that a checkpoint needs in order to go on with the same batches."""

    epoch: int
    #: How many of the epoch's batches lie before it.
    batches: int = 0
    #: For a sampler, a digest of its order, which a resumed pass must get again. For an iterable dataset, the
    #: bookmark from which its shards go on.
    order: Any = None

    def next_epoch(self) -> Position:
        return Position(self.epoch + 1)

    def rebatched(self, then: int, now: int) -> Position:
        """Return the same number of samples into the epoch, rounded down, for another global batch size."""
        return Position(self.epoch, self.batches * then // now)
