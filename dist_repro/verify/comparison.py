"""Compares a launch with the straight run, and names the script's variables that differ."""

from __future__ import annotations

from typing import NamedTuple

from dist_repro.diff import runs
from dist_repro.diff.report import Difference, Report
from dist_repro.trace.compare import Mismatch
from dist_repro.verify import watched
from dist_repro.verify.inside import variables
from dist_repro.verify.launches import Outcome, Undecided
from dist_repro.verify.results import Check

_STATE = ("saved", "before", "after")
_NAMED = 4
#: The causes that a variable of the script's may be behind.
_OF_VARIABLES = ("forgotten state", "scheduler", "data position", "change between steps", "saved file")


class Lost(NamedTuple):
    """A variable that changes as training goes on, repeats from run to run, and differs after a resume."""

    name: str
    place: str
    #: Its value in the straight run, and in the resumed one.
    then: str
    now: str

    def __str__(self) -> str:
        hashed = self.then.startswith(variables.HASHED)
        return f"`{self.name}` at {self.place} {'differs' if hashed else f'was {self.then} and is {self.now}'}"


class Comparison:
    """Compares launches with the straight run. As long as the weights agree, a difference elsewhere is only a note."""

    def __init__(self, straight: Outcome) -> None:
        self.straight = straight
        self._ignored: set[tuple[str, str | None]] = set()
        #: A second run, which shows the variables that never repeat, such as timers.
        self.again: Outcome | None = None
        self.notes: list[str] = []

    def _excuses(self, found: Mismatch, *, resumed: bool) -> set[tuple[str, str | None]]:
        """What to ignore so that the comparison can go on past this mismatch. Nothing, if the mismatch counts.

        After a resume, a Run's entries must all agree, unless they differ between any two runs.
        """
        report = self.straight.report
        if not report.weights:
            return set()  # there are no weights to show that it is harmless
        if not report.watched and (found.kind == "batch" or (found.kind == "generators" and not resumed)):
            return set()  # a Run decides these, so the script has undone its work
        if found.kind in ("logged", "between"):
            return {(found.kind, name) for name in found.values}
        if found.kind not in _STATE:
            return {(found.kind, None)}
        if resumed and not report.watched:
            return set()
        return {(kind, name) for name in found.values if name not in report.weights for kind in _STATE}

    def of(self, other: Outcome, *, resumed: bool) -> Report:
        straight, ignored, excused = self.straight, set(self._ignored), list[Report]()
        while True:
            report = runs.compare_traces(
                straight.home,
                other.home,
                forgotten=straight.forgotten,
                ignored=ignored,
                explain_watched=watched.difference,
            )
            if report.mismatch is None or not (excuses := self._excuses(report.mismatch, resumed=resumed)):
                break
            ignored |= excuses
            excused.append(report)
        if report.mismatch is None:
            if not resumed:
                self._ignored |= ignored
            self.notes += [_note(one.first_difference, resumed=resumed) for one in excused if one.first_difference]
        else:
            report = self._root(excused, report)
        if resumed and report.first_difference and report.first_difference.cause in _OF_VARIABLES:
            report.first_difference.explanation += self.variables(other, report.first_difference)
        return report

    def judge(self, check: Check, other: Outcome, *, resumed: bool = False, whole: bool = True) -> None:
        """`whole` says that the launch should have gone as far as the straight run."""
        report = self.of(other, resumed=resumed)
        check.detail = check.detail or f"{report.steps} steps on {len(report.ranks)} rank(s)"
        check.first_difference = report.first_difference
        if whole and not check.first_difference:
            check.first_difference = self.check_length(other, report)

    def _root(self, excused: list[Report], final: Report) -> Report:
        """The difference that led to other weights.

        That happens within a step or two, so an excused difference that began earlier was harmless.
        """
        assert final.mismatch is not None
        since = final.mismatch.step - (2 if self.straight.report.watched else 0)
        return next((one for one in excused if one.mismatch and one.mismatch.step >= since), final)

    def check_length(self, other: Outcome, report: Report) -> Difference | None:
        """The difference, if a launch took another number of steps than the straight run."""
        ours, theirs = self.straight.report.steps_done, other.report.steps_done
        if ours != theirs:
            return Difference(
                min(ours, theirs),
                report.ranks,
                "batch",
                [],
                f"the number of steps ({ours} against {theirs})",
                "length",
                "The end of training depends on the clock, or on a counter that is not saved. Save the counter. With "
                "a Run, loop with run.steps(total), or with `for epoch in range(loader.epoch, epochs)`.",
            )
        expected = ours - ((other if other.report.watched else self.straight).report.start or 0)
        if report.notes or any(outcome.steps != expected for outcome in report.by_rank.values()):
            raise Undecided("The traces lack some steps or ranks. Make sure that the scratch directory has space.")
        return None

    def _lost(self, other: Outcome, rank: int, step: int) -> list[Lost]:
        straight, again, resumed = (
            variables.recorded(one.path, rank) if one else {} for one in (self.straight, self.again, other)
        )
        then, now, found = straight.get(step, {}), resumed.get(step, {}), []
        for name, (value, place) in then.items():
            changes = any(values.get(name, [value])[0] != value for values in straight.values())
            repeats = again.get(step, {}).get(name, [value])[0] == value
            if changes and repeats and (theirs := now.get(name, [value])[0]) != value:
                found.append(Lost(name, place, value, theirs))
        # Counters first, then floats, then arrays.
        return sorted(found, key=lambda one: (one.then.startswith(variables.HASHED), "." in one.then))

    def variables(self, other: Outcome, found: Difference) -> str:
        """A sentence that names the script's variables which differ in the first resumed step."""
        rank, step = (found.ranks or [0])[0], max(0, other.report.start or 0)
        lost = self._lost(other, 0 if other.report.virtual_ranks else rank, step)
        return f" In step {step}, {'; '.join(map(str, lost[:_NAMED]))}." if lost else ""

    def still_lost(self, other: Outcome) -> list[Lost]:
        """The variables that differ on any rank at a launch's last step. What each step assigns agrees by then."""
        step = other.report.steps_done - 1
        return [one for rank in range(other.report.world_size) for one in self._lost(other, rank, step)]

    def lost_average(self, other: Outcome) -> Difference | None:
        """Arrays with the shapes of the weights, which the resumed launch has changed and which still differ."""
        start, last = other.report.start or 0, other.report.steps_done - 1
        for rank in range(other.report.world_size):
            steps = variables.recorded(other.path, rank).values()
            for one in self._lost(other, rank, last):
                changed = any(values.get(one.name, [one.now])[0] != one.now for values in steps)
                if changed and one.then.startswith(variables.LIKE_WEIGHTS):
                    advice = (
                        f"`{one.name}` at {one.place} has the shapes of the weights and changes with them, as a moving "
                        "average does, but the resume starts it afresh. Save it, and restore it when resuming."
                    )
                    return Difference(start, [rank], "state", [one.name], f"`{one.name}`", "forgotten state", advice)
        return None


def _note(found: Difference, *, resumed: bool) -> str:
    when = "after a resume" if resumed else "between two runs"
    return f"The weights agree, but there is a difference {when} in {found.description}, from step {found.step}."
