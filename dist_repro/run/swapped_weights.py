"""Tells whether the weights are still those that the last step left, as they are not while an average is swapped in.

Hashing them after each step would cost too much, and a write through `.data` advances no counter. So a few values of
each tensor stand for it.
"""

from __future__ import annotations

from typing import Any

from dist_repro.checkpoint.format.encoding import Encoder
from dist_repro.state.registry import Registry


def _digest(samples: list[Any]) -> str:
    """It is the same wherever the samples are, since a script may move its model to the CPU before it saves."""
    encoder = Encoder(with_secrets=True)
    encoder.encode(samples, "weights")
    return " ".join(encoder.blobs)


class SwappedWeights:
    def __init__(self, registry: Registry) -> None:
        self._entries = registry.trained()
        self._trained: list[Any] = []

    def mark(self) -> None:
        """Take the present weights for the ones that training goes on from."""
        self._trained = [entry.sample() for entry in self._entries]

    def reading(self) -> str:
        """A value that changes with the weights."""
        return _digest([entry.sample(anew=True) for entry in self._entries])

    def are_swapped(self, reading: str) -> bool:
        return reading != _digest(self._trained)
