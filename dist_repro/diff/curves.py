"""A run's logged numbers, thinned out for a plot."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from dist_repro.trace import lines
from dist_repro.trace.reader import History

MAX_POINTS = 1000
MAX_CURVES = 24

Points = list[tuple[int, float]]


class _Curve:
    """The points of one plot. It keeps every nth, and doubles n when it is full."""

    def __init__(self) -> None:
        self.points: Points = []
        self._stride, self._seen = 1, 0

    def add(self, step: int, value: float) -> None:
        if self._seen % self._stride == 0:
            self.points.append((step, value))
            if len(self.points) == MAX_POINTS:
                self.points, self._stride = self.points[::2], 2 * self._stride
        self._seen += 1


def _logged(history: History) -> Iterator[tuple[int, dict[str, Any]]]:
    """The logged values by step. Of a long trace, only evenly spaced lines are parsed."""
    stride = sum(1 for _ in history.steps()) // 20_000 | 1
    for step, line in history.steps():
        if step % stride == 0:
            yield step, lines.parse_step(step, line)["logged"]
    for step, record in history.events():
        yield step, record.get("between", {})


def curves(history: History) -> dict[str, Points]:
    found: dict[str, _Curve] = {}
    for step, values in _logged(history):
        for name, value in values.items():
            if type(value) in (int, float) and math.isfinite(value) and (name in found or len(found) < MAX_CURVES):
                found.setdefault(name, _Curve()).add(step, value)
    return {name: sorted(curve.points) for name, curve in found.items()}
