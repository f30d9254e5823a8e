"""What a function's code says of its variables: its loops, what it may still read, and where values come from."""

from __future__ import annotations

import bisect
import functools
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import NamedTuple

from dist_repro.process import bytecode
from dist_repro.process.bytecode import Kind, Statement

_CLOCKS = frozenset(
    """time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time default_timer timer
    timestamp""".split()  # noqa: SIM905
)


class Loop(NamedTuple):
    #: It stays the same when lines are added to the script.
    name: str
    #: The offsets of its instructions. It begins at its head, where each round starts.
    span: range
    #: Of a `for` loop: its targets, as `epoch` or `self.epoch`, and the names in the expression after `in`.
    targets: tuple[str, ...] = ()
    source: frozenset[str] = frozenset()


class Flow:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.statements = bytecode.statements(code)
        self._starts = [statement.start for statement in self.statements]
        self._by_start = dict(zip(self._starts, self.statements))
        #: Outer loops come before the loops inside them.
        self.loops = list(self._find_loops())
        #: The variables and attributes that are set from a clock.
        self.timed = self.derived_from(_CLOCKS)
        #: The variables that it reads, its own or not, those that it assigns, and those that it may write into.
        self.names = frozenset(name for statement in self.statements for name in statement.reads)
        self.assigned = {name for statement in self.statements for name in statement.stores}
        acting = [one for one in self.statements if one.kind in (Kind.CALL, Kind.WRITE)]
        self.written = {name for one in acting for name in one.written}
        self.variables = frozenset([*code.co_varnames, *code.co_cellvars, *code.co_freevars])

    def at(self, offset: int) -> Statement:
        return self.statements[bisect.bisect_right(self._starts, offset) - 1]

    def between(self, start: int, end: int) -> list[Statement]:
        return self.statements[bisect.bisect_left(self._starts, start) : bisect.bisect_left(self._starts, end)]

    # Loops

    def _find_loops(self) -> Iterator[Loop]:
        ends: dict[int, int] = {}
        for statement in self.statements:
            if statement.kind is Kind.HANDLER and sys.version_info >= (3, 12):
                break  # exception handlers come last, and jump back without being loops
            if statement.kind is Kind.NEXT:
                ends[statement.start] = statement.successors[0]
            for head in statement.successors:
                if head <= statement.start:
                    ends[head] = max(ends.get(head, 0), self._end_of(statement))
        seen = Counter[str]()
        for head, end in sorted(ends.items()):
            targets, source = self._for_statement(head) if self.at(head).kind is Kind.NEXT else ((), frozenset[str]())
            name = f"for {', '.join(targets)}" if targets else "while"
            seen[name] += 1
            yield Loop(f"{name} #{seen[name]}", range(head, end), targets, source)

    def _end_of(self, statement: Statement) -> int:
        following = bisect.bisect_right(self._starts, statement.start)
        return self._starts[following] if following < len(self._starts) else len(self.code.co_code)

    def _for_statement(self, head: int) -> tuple[tuple[str, ...], frozenset[str]]:
        assignment = self.at(self.at(head).successors[-1])
        attributes = [".".join([*chain, name]) for chain, name in zip(assignment.chains, assignment.sets)]
        return (*assignment.stores, *attributes), frozenset(self.at(head - 1).mentions)

    def open_loops(self, offset: int) -> list[Loop]:
        return [loop for loop in self.loops if offset in loop.span]

    def is_at_head(self, offset: int) -> bool:
        """Whether the function is asking a `for` loop's iterator for its next item."""
        return self.at(offset).kind is Kind.NEXT

    def collects(self, loop: Loop) -> bool:
        """Whether it is a comprehension."""
        return self.between(loop.span.start, loop.span.stop)[-1].kind is Kind.COLLECT

    def uses_result(self, span: range, loop: Loop, temporary: Collection[str]) -> bool:
        """Whether what is computed in this part of a loop goes into a list, or a variable that is read later."""
        body = self.between(loop.span.start, loop.span.stop)
        later = (one for one in body if one.start >= self.at(span.stop).start)
        assignment = next((one for one in later if set(one.stores) - set(temporary) or one.kind is Kind.CALL), None)
        if assignment is None:
            return False
        names = set(assignment.stores) - set(temporary)
        is_read = any(names & self.live(start) for start in assignment.successors)
        return is_read or not {"append", "extend"}.isdisjoint(self.at(span.start).mentions)

    def assigned_in(self, loop: Loop) -> set[str]:
        """The variables that the loop's body assigns."""
        statements = self.between(loop.span.start, loop.span.stop)
        return {name for statement in statements[2 if loop.targets else 0 :] for name in statement.stores}

    # What may run

    def reachable(self, starts: Iterable[int], *, until: Collection[int] = ()) -> list[Statement]:
        """The statements that may run from these on, before one of those at `until` does."""
        found, waiting = set[int](), list(starts)
        while waiting:
            if (start := waiting.pop()) not in found and start not in until:
                found.add(start)
                waiting += self._by_start[start].successors
        return [self._by_start[start] for start in sorted(found)]

    @functools.cached_property
    def _live(self) -> dict[int, frozenset[str]]:
        live = dict.fromkeys(self._starts, frozenset[str]())
        changed = True
        while changed:
            changed = False
            for statement in reversed(self.statements):
                later = frozenset[str]().union(*(live[start] for start in statement.successors))
                now = later.difference(statement.stores) | statement.reads
                changed |= now != live[statement.start]
                live[statement.start] = now
        return live

    @functools.cached_property
    def _read_by_handlers(self) -> frozenset[str]:
        usual = set(self.reachable([0]))
        return frozenset(name for one in self.statements if one not in usual for name in one.reads)

    def live(self, offset: int, *, goes_on: bool = False) -> frozenset[str]:
        """The variables that may be read, before they are assigned, by the statement at this offset or later.

        `goes_on` says that it is the head of a loop that has another item.
        """
        statement = self.at(offset)
        successors = statement.successors[-1:] if goes_on else statement.successors
        later = frozenset[str]().union(*(self._live[start] for start in successors))
        shared = {*self.code.co_cellvars, *self.code.co_freevars}
        return later.difference(statement.stores) | statement.reads | self._read_by_handlers | shared

    # Where values come from, and go to

    def derived_from(self, names: Collection[str]) -> set[str]:
        """The variables and attributes that are computed from one of these names, directly or not."""
        found: set[str] = set()
        while True:
            sources = found.union(names)
            made = [one for one in self.statements if not sources.isdisjoint(one.mentions)]
            if not (new := {name for one in made for name in [*one.stores, *one.sets]} - found):
                return found
            found |= new

    def feeding(self, names: Collection[str]) -> set[str]:
        """The variables and attributes that go into a call of, or a write to, one of these names."""
        acting = [one for one in self.statements if one.kind in (Kind.CALL, Kind.WRITE)]
        found = {name for one in acting if not one.mentions.isdisjoint(names) for name in one.mentions}
        while True:
            made = [one for one in self.statements if not found.isdisjoint([*one.stores, *one.sets])]
            if not (new := {name for one in made for name in one.mentions} - found):
                return found
            found |= new

    def guarded_by(self, flag: str) -> list[Statement] | None:
        """If a variable is read only by one `if` with no `else`, whose block assigns it, return that block."""
        tests = [statement for statement in self.statements if flag in statement.reads]
        if len(tests) != 1 or tests[0].mentions != {flag} or len(tests[0].successors) != 2:
            return None
        for inside, past in (tests[0].successors, reversed(tests[0].successors)):
            block = self.reachable([inside], until=[self._skipping_jumps(past)])
            if tests[0] not in block and any(flag in statement.stores for statement in block):
                return block
        return None

    def _skipping_jumps(self, start: int) -> int:
        statement = self._by_start[start]
        is_jump = statement.kind is Kind.OTHER and not (statement.mentions or statement.stores)
        return statement.successors[0] if is_jump and len(statement.successors) == 1 else start


@functools.lru_cache(1024)
def flow_of(code: CodeType) -> Flow:
    return Flow(code)
