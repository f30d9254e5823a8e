"""Notices a scheduler that code between steps moves on, where a resume has skipped that code or has run it twice.

Repeated steps show that too, but a run that was killed right after its save has left none.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dist_repro.errors import warn
from dist_repro.state.entries import Entry

_IN_A_PASS, _AFTER_A_PASS = "between two steps", "between two epochs"
_REMEDIES = {
    _IN_A_PASS: "Step it inside the step, or after the inner loop.",
    _AFTER_A_PASS: "Step it after the inner loop, and before run.save().",
}
#: By a scheduler's name, a number of its steps.
Counts = dict[str, Any]


class ScheduleGaps:
    """Learns how far each scheduler moves between two steps, and warns if it moves otherwise across a resume."""

    def __init__(self, entries: Mapping[str, Entry], saved: Mapping[str, Any]) -> None:
        self._schedules = {name: entry for name, entry in entries.items() if entry.schedule_step() is not None}
        #: The kind of the gap after the last step, and the counts as it began.
        self._kind: str | None = saved.get("kind")
        self._counts: Counts = dict(saved.get("counts", {}))
        #: For each kind of gap, the moves in all that were seen. None stands for moves that vary.
        self._usual: dict[str, Counts] = {kind: dict(moves) for kind, moves in saved.get("usual", {}).items()}
        self._at_resume = self._kind is not None
        self._unchecked: tuple[str, Counts] | None = None

    def record(self) -> dict[str, Any]:
        return {"kind": self._kind, "counts": self._counts, "usual": {k: dict(v) for k, v in self._usual.items()}}

    def _read(self) -> Counts:
        return {name: entry.schedule_step() for name, entry in self._schedules.items()}

    def _moves(self) -> Counts:
        return {name: count - self._counts[name] for name, count in self._read().items() if name in self._counts}

    def begin(self, *, ends_pass: bool) -> None:
        """Open a gap, as a step ends."""
        if self._schedules:
            self._kind = _AFTER_A_PASS if ends_pass else _IN_A_PASS
            self._counts = self._read()

    def pass_ended(self) -> None:
        """The last step has turned out to be the last of its pass."""
        if self._kind is not None:
            self._kind = _AFTER_A_PASS

    def skip_resume(self) -> None:
        """The user has been told of this resume already."""
        if self._at_resume:
            self._kind, self._at_resume = None, False

    def end(self, *, check_resume: bool) -> None:
        """Close the gap, as a step begins."""
        kind, self._kind = self._kind, None
        if kind is None:
            return
        if self._at_resume:
            self._at_resume = False
            self._unchecked = (kind, self._moves()) if check_resume else None
        else:
            usual = self._usual.setdefault(kind, {})
            for name, move in self._moves().items():
                usual[name] = move if usual.get(name, move) == move else None
        if self._unchecked and self._unchecked[0] in self._usual:
            (kind, moves), self._unchecked = self._unchecked, None
            for name, move in moves.items():
                if (expected := self._usual[kind].get(name)) not in (None, move):
                    warn(
                        f"state[{name!r}] takes {expected} step(s) {kind}, but took {move} across the resume, so the "
                        f"resume is not exact. {_REMEDIES[kind]}"
                    )

    def is_behind(self) -> bool:
        """Whether the code after the last step has yet to move a scheduler as it always has."""
        usual = self._usual.get(self._kind or "", {})
        return any(move < (usual.get(name) or 0) for name, move in self._moves().items())
