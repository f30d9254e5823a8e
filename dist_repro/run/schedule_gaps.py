"""Learns how far the code between two steps moves each scheduler, to tell whether that code has run yet."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypedDict

from dist_repro.state.entries import Entry

IN_A_PASS, AFTER_A_PASS = "between two steps", "between two epochs"
#: By a scheduler's name, a number of its steps.
Counts = dict[str, int]


class SavedGaps(TypedDict):
    kind: str | None
    counts: Counts
    usual: dict[str, dict[str, int | None]]


class ScheduleGaps:
    def __init__(self, entries: Mapping[str, Entry], saved: SavedGaps | None) -> None:
        self._schedules = {name: entry for name, entry in entries.items() if entry.schedule_step() is not None}
        saved = saved or SavedGaps(kind=None, counts={}, usual={})
        #: The kind of the gap after the last step, and the counts as it began.
        self._kind, self._counts = saved["kind"], dict(saved["counts"])
        #: For each kind of gap, the moves in all that were seen. None stands for moves that vary.
        self.usual = {kind: dict(moves) for kind, moves in saved["usual"].items()}
        self._at_resume = self._kind is not None
        #: The kind of the gap in which the run was resumed, and the moves in it. Nothing is learnt from those.
        self.across_resume: tuple[str, Counts] | None = None

    def record(self) -> SavedGaps:
        usual = {kind: dict(moves) for kind, moves in self.usual.items()}
        return SavedGaps(kind=self._kind, counts=self._counts, usual=usual)

    def _read(self) -> Counts:
        return {name: entry.schedule_step() or 0 for name, entry in self._schedules.items()}

    def _moves(self) -> Counts:
        return {name: count - self._counts[name] for name, count in self._read().items() if name in self._counts}

    def begin(self, *, ends_pass: bool) -> None:
        """Open a gap, as a step ends."""
        if self._schedules:
            self._kind = AFTER_A_PASS if ends_pass else IN_A_PASS
            self._counts = self._read()

    def end(self, *, new_pass: bool) -> None:
        """Close the gap, as a step begins. Only `new_pass` may show that the last step has ended its pass."""
        if self._kind is None:
            return
        kind, self._kind = AFTER_A_PASS if new_pass else self._kind, None
        if self._at_resume:
            self._at_resume, self.across_resume = False, (kind, self._moves())
            return
        usual = self.usual.setdefault(kind, {})
        for name, move in self._moves().items():
            usual[name] = move if usual.get(name, move) == move else None

    def is_behind(self) -> bool:
        """Whether the code after the last step has yet to move a scheduler as it always has."""
        usual = self.usual.get(self._kind or "", {})
        return any(move < (usual.get(name) or 0) for name, move in self._moves().items())
