"""Collects a process's fingerprints step by step, writes them when they are ready, and checks repeated steps."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple, Optional, Protocol

from dist_repro import frameworks
from dist_repro.errors import ReproError, name_ranks, warn
from dist_repro.process.steps import Step
from dist_repro.rng import global_generators
from dist_repro.storage.folders import Folder
from dist_repro.trace import compare, fingerprints, lines
from dist_repro.trace.fingerprints import Fingerprint, Part
from dist_repro.trace.lines import Header, Record, Values
from dist_repro.trace.segments import Follower, History, Writer

#: A process with more virtual ranks than this opens their files anew at each step.
_MAX_OPEN = 64
_NO_STEP = Step(0)


class _Unordered:
    """Fingerprints whose order does not count."""

    def __init__(self, members: Sequence[Fingerprint]) -> None:
        self._members = members

    def ready(self) -> bool:
        return all([member.ready() for member in self._members])  # noqa: C419

    def result(self) -> str:
        return Fingerprint(sorted(member.result().encode() for member in self._members)).result()


class _Waiting(NamedTuple):
    step: int
    is_step: bool
    by_rank: dict[int, Record]
    #: Where in those records the values are that are not final yet.
    late: list[tuple[Values, str]]

    def ready(self) -> bool:
        return all([values[name].ready() for values, name in self.late])  # noqa: C419


def _waiting(step: int, is_step: bool, by_rank: dict[int, Record]) -> _Waiting:
    kinds = [values for record in by_rank.values() for kind, values in record.items() if kind != "generators"]
    return _Waiting(
        step, is_step, by_rank, [(kind, n) for kind in kinds for n in kind if fingerprints.is_pending(kind[n])]
    )


def _in_order(groups: Sequence[Mapping[int, Part]]) -> Fingerprint:
    """The gradients by their parameters' indices. Those of one parameter stay in the order of their arrival."""
    if len(groups) == 1:
        return Fingerprint(map(groups[0].__getitem__, sorted(groups[0])))
    indices = list(itertools.chain.from_iterable(groups))
    parts = [part for group in groups for part in group.values()]
    return Fingerprint(map(parts.__getitem__, sorted(range(len(parts)), key=indices.__getitem__)))


class _Earlier:
    """What one rank recorded before this start."""

    def __init__(self, history: History, start: int) -> None:
        self._start = start
        self._steps, self._events = Follower(history.steps(start)), Follower(history.events(start))

    def mismatch(self, step: int, record: Record) -> compare.Mismatch | None:
        line, events = self._steps.at(step), self._events.at(step)
        if step == self._start:  # the script has come another way to its first step
            record = {kind: values for kind, values in record.items() if not kind.startswith(("between", "saved"))}
        if line is None and events is None:
            return None
        return compare.mismatch(step, {**(lines.parse_step(step, line) if line else {}), **(events or {})}, record)


class Recorder:
    """`ranks` are this process's: its own, or its virtual ones."""

    def __init__(
        self, home: Folder, ranks: range, attempt: int, about: Header, suspects: Callable[[], list[str]]
    ) -> None:
        """`suspects` lists what may explain a repeated step that differs."""
        self._suspects = suspects
        self._home, self._ranks = home, ranks
        self._writers = {rank: Writer(home, rank, attempt, about, stay_open=len(ranks) <= _MAX_OPEN) for rank in ranks}
        self._earlier: dict[int, _Earlier] = {}
        self._waiting: deque[_Waiting] = deque()
        self._step = _NO_STEP
        self._records: dict[int, Record] = {}
        self._gradients: dict[int, list[Mapping[int, Part]]] | None = None
        #: Whether the step in progress records each module.
        self.detailed = False
        #: How a repeated step has differed from its first record.
        self.difference: str | None = None

    def hold(self, holds: bool) -> None:
        """Keep the records in memory, or stop doing so."""
        for writer in self._writers.values():
            writer.is_holding = holds

    def discard(self) -> None:
        self._writers, self._earlier = {}, {}

    def check_against(self, histories: Mapping[int, History], start: int) -> None:
        self._earlier = {rank: _Earlier(history, start) for rank, history in histories.items()}

    def begin(self, step: Step, *, detailed: bool, gradients: bool) -> None:
        step.after_turn.append(self.add_generators)
        step.on_retake.append(self._forget_turn)
        self._step, self.detailed = step, detailed
        self._records = {rank: {} for rank in self._ranks}
        self._gradients = {rank: [] for rank in self._ranks} if gradients else None

    def _turn(self) -> Sequence[int]:
        """Outside a virtual rank's turn, what happens concerns all of this process's. A stand-in's concerns none."""
        rank = self._step.virtual_rank
        return self._ranks if rank is None else (rank,) if rank in self._ranks else ()

    def _forget_turn(self) -> None:
        for rank in self._turn():
            self._records[rank] = {kind: one for kind, one in self._records[rank].items() if kind == "logged"}
            (self._gradients or {}).get(rank, []).clear()

    def add(self, kind: str, name: str, value: object) -> None:
        """Put a value into the step in progress. A name that comes again is numbered."""
        for rank in self._turn():
            values = self._records[rank].setdefault(kind, {})
            unused, count = name, 1
            while unused in values:
                count += 1
                unused = f"{name} #{count}"
            values[unused] = value

    def add_gradients(self, by_index: Mapping[int, Part]) -> None:
        """Each goes by its parameter's index, so that the order of their arrival does not count."""
        if self._gradients is not None:
            for rank in self._turn():
                self._gradients[rank].append(by_index)

    def is_waiting(self) -> bool:
        return bool(self._waiting) or any(writer.is_holding for writer in self._writers.values())

    def saw_gradients(self) -> bool:
        return any((self._gradients or {}).values())

    def add_generators(self) -> None:
        """Where the global generators stand, unless the ranks concerned have had a turn of their own."""
        found = global_generators.fingerprints()
        for rank in self._turn():
            if self._step.virtual_rank is not None or "generators" not in self._records[rank]:
                self._records[rank]["generators"] = found

    def end(self) -> None:
        self.add_generators()
        batches = self._step.batches or [{None: self._step.item}]
        for rank, record in self._records.items():
            if used := [fingerprint for batch in batches if (fingerprint := batch.get(rank) or batch.get(None))]:
                record["batch"] = {"": _Unordered(used)}
            if self._gradients is not None:
                record["gradients"] = {"": _in_order(self._gradients[rank])}
        self._waiting.append(_waiting(self._step.number, True, self._records))
        self._step, self._records, self._gradients = _NO_STEP, {}, None

    def event(self, step: int, record: Record) -> None:
        """Something about the whole process, which its first rank's trace holds."""
        self._waiting.append(_waiting(step, False, {self._ranks[0]: record}))

    def write(self, *, wait: bool) -> None:
        try:
            while self._waiting and (wait or self._waiting[0].ready()):
                step, is_step, by_rank, late = self._waiting.popleft()
                for values, name in late:
                    values[name] = values[name].result()
                if self._earlier:
                    self._report({rank: self._check(rank, step, record) for rank, record in by_rank.items()})
                for rank in by_rank.keys() & self._writers.keys():
                    self._writers[rank].add(step, by_rank[rank], is_step=is_step)
            if self._waiting:
                self._waiting[-1].ready()  # starts its transfer
            if wait:
                for writer in self._writers.values():
                    writer.write()
        except OSError as error:
            self._writers = {}
            warn(
                f"Cannot write the trace in {self._home.location} ({error}), so it ends here. Training is not "
                "affected. Free some space, or pass Run(..., trace=False)."
            )

    def _check(self, rank: int, step: int, record: Record) -> compare.Mismatch | None:
        try:
            return self._earlier[rank].mismatch(step, record) if rank in self._earlier else None
        except (OSError, ReproError) as error:
            self._earlier = {}
            warn(f"The steps that this run repeats cannot be checked against their first record. {error}")
            return None

    def _report(self, found: Mapping[int, compare.Mismatch | None]) -> None:
        if first := compare.earliest(*found.values()):
            self.discard()
            ranks = [rank for rank, one in found.items() if one and one.moment == first.moment]
            suspects = self._suspects()
            named = f" Suspects: {'; '.join(suspects[:8])}." if suspects else ""
            self.difference = (
                f"Step {first.step} differs from its first record on {name_ranks(ranks)}, in "
                f"{compare.describe(first).text}. Most likely the script, its data or a file that it reads has "
                f"changed, or it uses the clock or a generator with no seed.{named} Undo that change, or find "
                "it with `dist-repro verify -- COMMAND`."
            )


class Probe(Protocol):
    """Reports a framework's gradients, and in a detailed step its modules' outputs."""

    def begin(self, recorder: Recorder) -> None: ...

    def end(self) -> None: ...


#: Makes the probe of the objects in `state`. A framework whose gradients cannot be seen has none.
PROBES = frameworks.Slot[Callable[[Mapping[str, object]], Optional[Probe]]]()
