"""Finds the first step at which two traces part."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Optional, TypeVar

from dist_repro.trace import lines
from dist_repro.trace.lines import Record
from dist_repro.trace.segments import History

T = TypeVar("T")


class Mismatch(NamedTuple):
    """Ordered by when it arose."""

    step: int
    phase: int
    #: For each name that differs, both values.
    values: dict[str, tuple[object, object]]

    @property
    def kind(self) -> str:
        return lines.COMPARED[self.phase]

    @property
    def moment(self) -> tuple[int, int]:
        return self.step, self.phase


def _phase(kind: str) -> int | None:
    name = kind.partition(" ")[0]
    return lines.COMPARED.index(name) if name in lines.COMPARED else None


#: Kinds of record with a name in each, that a comparison leaves out. The name None stands for all.
Ignored = Collection[tuple[str, Optional[str]]]


def mismatch(step: int, left: Record, right: Record, ignored: Ignored = ()) -> Mismatch | None:
    """Only what both records hold is compared: runs may log, save and trace at different steps."""
    found = []
    for kind in left.keys() & right.keys():
        ours, theirs = left[kind], right[kind]
        # repr tells -0.0 from 0.0, and takes NaN for NaN.
        values = {n: (ours[n], theirs[n]) for n in ours if n in theirs and repr(ours[n]) != repr(theirs[n])}
        if values and (phase := _phase(kind)) is not None:
            sort = lines.COMPARED[phase]
            values = {n: pair for n, pair in values.items() if (sort, n) not in ignored and (sort, None) not in ignored}
            found += [Mismatch(step, phase, values)] if values else []
    return earliest(*found)


def earliest(*found: Mismatch | None) -> Mismatch | None:
    return min(filter(None, found), key=lambda one: one.moment, default=None)


def _shared(left: Iterator[tuple[int, T]], right: Iterator[tuple[int, T]]) -> Iterator[tuple[int, T, T]]:
    try:
        for (step, ours), (other, theirs) in zip(left, right):
            while step != other:
                if step < other:
                    step, ours = next(left)
                else:
                    other, theirs = next(right)
            yield step, ours, theirs
    except StopIteration:
        return


@dataclass
class RankOutcome:
    """How one rank compares."""

    #: The runs of steps that both traces hold, each as its first step and the one after its last.
    shared: list[list[int]] = field(default_factory=list)
    first: Mismatch | None = None

    @property
    def steps(self) -> int:
        return sum(end - start for start, end in self.shared)


def compare_rank(left: History, right: History, ignored: Ignored = ()) -> RankOutcome:
    outcome = RankOutcome()
    expected, searching = -1, True
    for step, ours, theirs in _shared(left.steps(), right.steps()):
        if step != expected:
            if outcome.shared:
                outcome.shared[-1][1] = expected
            outcome.shared.append([step, step])
        expected = step + 1
        if ours != theirs and searching:
            outcome.first = mismatch(step, lines.parse_step(step, ours), lines.parse_step(step, theirs), ignored)
            searching = outcome.first is None
    if outcome.shared:
        outcome.shared[-1][1] = expected
    for step, our_events, their_events in _shared(left.events(), right.events()):
        if outcome.first is not None and step > outcome.first.step:
            break
        outcome.first = earliest(outcome.first, mismatch(step, our_events, their_events, ignored))
    return outcome


class Description(NamedTuple):
    """What differs."""

    sort: str
    names: list[str]
    text: str


def describe(found: Mismatch) -> Description:
    kind, names = found.kind, [name for name in found.values if name]
    if kind in ("saved", "before", "after"):
        when = "after the step" if kind == "after" else "before the step"
        return Description("state", names, f"{', '.join(f'state[{name!r}]' for name in names)} {when}")
    if kind in ("between", "logged"):
        name = names[0] if names else ""
        ours, theirs = found.values[name]
        return Description("logged", names, f"the logged value {name!r} ({ours!r} against {theirs!r})")
    if kind == "generators":
        return Description(kind, names, f"the global generators ({', '.join(names)})")
    if kind == "outputs":
        return Description("module", names[:1], f"the output of {names[0]}")
    if kind == "backward":
        return Description("gradients", names[:1], f"the local gradient of {names[0]}")
    return Description(kind, [], "the batch" if kind == "batch" else "the local gradients")
