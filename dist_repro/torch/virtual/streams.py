"""Gives each virtual rank the stream that a process of that rank would have."""

from __future__ import annotations

import functools

from dist_repro.job import current
from dist_repro.process import steps
from dist_repro.rng import derivations, global_generators
from dist_repro.rng.counters import counters

#: Loops between steps are counted among the entries of `shared`, because those are saved. No user's group is negative.
_BETWEEN_STEPS = ("each", -1)


class Streams:
    """The streams of one loop over the virtual ranks."""

    def __init__(self) -> None:
        seed = current().seed
        self._step = steps.current()
        if self._step is not None:
            self._key_of = functools.partial(derivations.step, seed, counters.step)
        else:
            loop = counters.entries[_BETWEEN_STEPS]
            counters.entries[_BETWEEN_STEPS] += 1
            self._key_of = functools.partial(derivations.turn_between_steps, seed, counters.step, loop)
        self._outer = global_generators.capture()
        self._entries = self._entries_after = counters.entries

    def enter(self, rank: int) -> None:
        """Put the generators on a virtual rank's stream. Within one step, it goes on where the last loop left it."""
        counters.entries = self._entries.copy()
        if self._step is not None:
            self._step.virtual_rank = rank
        if self._step is not None and rank in self._step.paused_streams:
            global_generators.restore(self._step.paused_streams[rank])
        else:
            global_generators.rekey(self._key_of(rank))

    def leave(self, rank: int) -> None:
        if self._step is not None:
            for notify in self._step.after_turn:
                notify()
            self._step.virtual_rank = None
            self._step.paused_streams[rank] = global_generators.capture()
        if self._entries_after is self._entries:
            self._entries_after = counters.entries

    def close(self) -> None:
        if self._step is not None:
            self._step.virtual_rank = None
        counters.entries = self._entries_after
        global_generators.restore(self._outer)
