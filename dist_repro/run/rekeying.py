"""Gives each step a random stream of its own."""

from __future__ import annotations

from dist_repro.process.steps import Observer, Step
from dist_repro.rng import derivations, global_generators
from dist_repro.rng.counters import counters
from dist_repro.rng.set_up_draws import set_up_draws


class Rekeyer(Observer):
    def __init__(self, seed: int, rank: int | None) -> None:
        """With virtual ranks `rank` is None: the turns have their own streams, and the rest is alike everywhere."""
        self._seed, self._rank = seed, rank

    def before_step(self, step: Step) -> None:
        set_up_draws.step_begins()
        counters.restart(step.number)
        global_generators.rekey(derivations.step(self._seed, step.number, self._rank))
