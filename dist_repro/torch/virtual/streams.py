"""Gives each virtual rank the stream that a process of that rank would have."""

from __future__ import annotations

from dist_repro.job import current
from dist_repro.process.progress import progress
from dist_repro.rng import global_generators
from dist_repro.rng.keys import key

#: Counts loops between steps among the entries of `shared`, which are saved. No user's group is negative.
_BETWEEN_STEPS = ("each", -1)


class Streams:
    """The streams of one loop over the virtual ranks."""

    def __init__(self) -> None:
        seed = current().seed
        if progress.in_step:
            self._path: tuple[int | str, ...] = (seed, "step", progress.step)
            self._paused = progress.paused_streams  # a rank goes on where the step's last loop left it
        else:
            self._path = (seed, "each", progress.step, progress.entries[_BETWEEN_STEPS])
            progress.entries[_BETWEEN_STEPS] += 1
            self._paused = {}
        self._outer = global_generators.capture()
        self._entries = self._entries_after = progress.entries

    def enter(self, rank: int) -> None:
        progress.turn, progress.entries = rank, self._entries.copy()
        if rank in self._paused:
            global_generators.restore(self._paused[rank])
        else:
            global_generators.rekey(key(*self._path, rank))

    def leave(self, rank: int) -> None:
        if progress.recorder is not None:
            progress.recorder.add_generators()
        progress.turn = None
        if progress.in_step:
            self._paused[rank] = global_generators.capture()
        if self._entries_after is self._entries:
            self._entries_after = progress.entries

    def close(self) -> None:
        progress.turn, progress.entries = None, self._entries_after
        global_generators.restore(self._outer)
