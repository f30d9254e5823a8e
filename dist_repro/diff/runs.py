"""Compares the traces of two runs."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Callable, NamedTuple

from dist_repro.diff import causes
from dist_repro.diff.report import Difference, Report
from dist_repro.errors import ReproError, name_ranks
from dist_repro.startup import environments, provenance
from dist_repro.state import agreement
from dist_repro.storage.folders import Folder
from dist_repro.trace import compare
from dist_repro.trace.segments import Follower, History, histories


def compare_traces(
    a: Folder,
    b: Folder,
    *,
    forgotten: Sequence[str] = (),
    ignored: compare.Ignored = (),
    track: Callable[[list[int]], Iterable[int]] = iter,
    explain_watched: Callable[[Report, list[int], History, History], Difference] | None = None,
) -> Report:
    """Find the first difference between two runs' traces, and its likely cause.

    `track` may wrap the ranks to show progress. `explain_watched` takes over for a script with no Run, whose trace
    holds other evidence. It gets the report so far, the ranks that differ first, and both histories of the lowest.
    """
    left, right = histories(a), histories(b)
    for home, found in ((a, left), (b, right)):
        if not found:
            raise ReproError(f"{home.location} holds no trace. Pass the directory of a run that has taken a step.")
        next(iter(found.values())).about(0)  # refuses a newer format
    outcomes = {
        rank: compare.compare_rank(left[rank], right[rank], ignored)
        for rank in track(sorted(left.keys() & right.keys()))
    }
    outcomes = {rank: outcome for rank, outcome in outcomes.items() if outcome.shared}
    if not outcomes:
        raise ReproError(
            f"{a.location} and {b.location} have no step of the same rank in common, so there is nothing to "
            "compare. Pass runs whose steps overlap."
        )
    report = Report(str(a.location), str(b.location), "traces", list(outcomes), by_rank=outcomes)
    report.steps = max(outcome.steps for outcome in outcomes.values())
    first = compare.earliest(*(outcome.first for outcome in outcomes.values()))
    ranks = [r for r, one in outcomes.items() if first and one.first and one.first.moment == first.moment]
    rank = (ranks or report.ranks)[0]
    step = first.step if first else outcomes[rank].shared[-1][1] - 1
    then, now = left[rank].about(step), right[rank].about(step)
    report.seeds = then.get("seed"), now.get("seed")
    report.environment = environments.changes(then.get("environment", {}), now.get("environment", {}))
    lowest = report.ranks[0]  # only rank 0 asks git
    report.provenance = provenance.changes(*(side[lowest].about(step).get("provenance", {}) for side in (left, right)))
    counts = then.get("ranks", 0), now.get("ranks", 0)
    if bool(then.get("watched")) != bool(now.get("watched")):
        raise ReproError(
            "One trace is a Run's and the other is from `dist-repro run --trace`, and they record different things. "
            "Trace both scripts with `dist-repro run --trace`."
        )
    report.mismatch = first
    if first and then.get("watched") and explain_watched:
        report.first_difference = explain_watched(report, ranks, left[rank], right[rank])
    elif first:
        starts = then.get("start", 0), now.get("start", 0)
        drifts = [drift.ranks for side in (left, right) if (drift := first_drift(side, step))]
        evidence = causes.Evidence(
            first.kind,
            step,
            report.seeds,
            counts,
            report.environment,
            resumed_at=max(starts) if starts[0] != starts[1] else None,
            notes={**_notes(left, step), **_notes(right, step)},
            drifting=ranks if ranks in drifts else (),
            forgotten=forgotten,
            provenance=report.provenance,
        )
        report.first_difference = Difference(step, ranks, *compare.describe(first), *causes.explain(evidence))
    elif counts[0] != counts[1]:
        step, extra = outcomes[rank].shared[0][0], list(range(min(counts), max(counts)))
        report.first_difference = Difference(step, extra, "batch", [], "the ranks", *causes.rank_count(*counts))
    if absent := sorted(set(range(min(counts))) - outcomes.keys()):
        report.notes.append(
            f"The comparison leaves out {name_ranks(absent)}. Each host keeps its own ranks' traces: copy the hosts' "
            "trace folders into one."
        )
    return report


def states(history: History, start: int = 0) -> Iterator[tuple[int, str, Mapping[str, object]]]:
    """Each record of the state from a step on: the steps done by then, the kind of record, and each entry's hash."""
    for step, record in history.events(start):
        for kind, entries in record.items():
            if (moment := kind.partition(" ")[0]) in ("saved", "before", "after") and entries:
                yield step + (moment == "after"), kind, entries


def shared_states(left: History, right: History, start: int = 0) -> Iterator[tuple[int, str, set[str]]]:
    """As `states`, for the entries that both traces record at the same moment. Only those are compared."""
    theirs = Follower(right.events(start))
    for done, kind, entries in states(left, start):
        record = theirs.at(done - kind.startswith("after")) or {}
        if names := entries.keys() & record.get(kind, {}).keys():
            yield done, kind, names


def _length(history: History) -> int:
    for segment in reversed(history.segments):
        if last := deque(history.steps(segment.first), maxlen=1):
            return last[0][0] + 1
    return 0


def add_coverage(report: Report, a: Folder, b: Folder) -> None:
    """Add both runs' lengths to the report on their traces, and say which steps' results those do not show."""
    rank = report.ranks[0]
    left, right = History(a, rank), History(b, rank)
    report.lengths = _length(left), _length(right)
    start, end = report.by_rank[rank].shared[0][0], report.by_rank[rank].shared[-1][1]
    if report.first_difference:
        return
    seen = max((done for done, _, _ in shared_states(left, right, start)), default=start)
    if seen < end:
        report.notes.append(
            f"From step {seen} on, the traces share no record of the weights, so only the batches, generators, "
            "gradients and logged values that both hold were compared. To compare the state too, save both runs "
            "after the same step."
        )


def _notes(side: Mapping[int, History], step: int) -> dict[str, str]:
    found: dict[str, str] = {}
    for _, record in itertools.takewhile(lambda event: event[0] <= step + 1, side[min(side)].events()):
        found.update(record.get("notes", {}))
    return found


class Drift(NamedTuple):
    step: int
    entry: str
    #: Those that stand apart.
    ranks: list[int]


def first_drift(side: Mapping[int, History], start: int = 0) -> Drift | None:
    """The first step after which replicas were seen to differ."""

    def weights(rank: int) -> Iterator[tuple[int, int, Mapping[str, Mapping[str, str]]]]:
        return ((step, rank, record["weights"]) for step, record in side[rank].events(start) if "weights" in record)

    # Each rank's file is open meanwhile, so the ranks go in groups, each beside the first.
    first, *others = sorted(side)
    found = []
    for index in range(0, len(others), 64):
        merged = heapq.merge(*map(weights, [first, *others[index : index + 64]]), key=lambda item: item[0])
        for step, group in itertools.groupby(merged, key=lambda item: item[0]):
            _, ranks, by_rank = zip(*group)
            if drifted := agreement.drifted(by_rank):
                name, places = next(iter(drifted.items()))
                found.append(Drift(step, name, [ranks[place] for place in places]))
                break
    return min(found, default=None)
