"""Moves on the counters that stand around our iterators, as in `enumerate(run.steps(loader))`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Callable

from dist_repro.process import counters
from dist_repro.run import moments
from dist_repro.run.moments import STEP, SavedMoment
from dist_repro.run.scopes import Scope
from dist_repro.state import iterators

#: Tells our iterator among those that a counter reads from.
IsOurs = Callable[[object], bool]


def may_hide_counts(scopes: Sequence[Scope]) -> bool:
    """Whether a loop has a counter that its targets do not show. Looking for it takes a scan of the heap."""
    loops = [(scope, scope.loops[-1]) for scope in scopes if scope.loops]
    is_wrapped = any(scope.is_generator for scope in scopes)
    names = ("islice", "enumerate") if is_wrapped else ("islice",)
    return any(moments.finds_its_way(scope, loop, names) for scope, loop in loops)


def read(is_ours: IsOurs, level: str) -> list[list[int]]:
    """For `SavedMoment.counts`. As a step begins, its item has been counted, and will be fetched again."""
    found, back = [], int(level == STEP)
    for wrapper, _ in counters.around(is_ours):
        if type(wrapper) is enumerate:
            found.append([counters.fields(wrapper).count - back])
        elif type(wrapper) is itertools.islice:
            numbers = counters.fields(wrapper)
            found.append([numbers.count - back, numbers.next - back * numbers.step, numbers.stop])
    return found


class Moved:
    """Make it as a resumed loop asks our iterator for its first item. `taken` items had come before the save."""

    def __init__(self, is_ours: IsOurs, saved: SavedMoment, scopes: Sequence[Scope], taken: int) -> None:
        self._taken = taken
        #: What could not be moved on, and whether an `islice` has no item left.
        self.problems: list[str] = []
        self.is_used_up = False
        wrappers = counters.around(is_ours)
        counting = [pair for pair in wrappers if type(pair[0]) in (enumerate, itertools.islice)]
        if [len(numbers) == 1 for numbers in saved["counts"]] == [type(one) is enumerate for one, _ in counting]:
            for (wrapper, _), numbers in zip(counting, saved["counts"]):
                self._set(counters.fields(wrapper), *numbers)
        else:
            self._by_targets(counting, _next_counts(saved, scopes), moves_itself=_moves_itself(scopes))
        for wrapper, passes_on in wrappers:
            if type(wrapper) is itertools.cycle and passes_on:
                self.problems.append(f"The loop {iterators.REPEATS}")
            elif type(wrapper) is zip and passes_on and taken and not _moves_itself(scopes):
                self._move_siblings(wrapper, is_ours)

    def _set(self, fields: Any, count: int, following: int | None = None, stop: int | None = None) -> None:
        if following is None:
            fields.count = count
        elif fields.stop == stop:  # or the script has cut off what is done by itself
            fields.count, fields.next = count, following
            self.is_used_up |= 0 <= fields.stop <= count

    def _by_targets(self, counting: list[tuple[Any, bool]], counts: Iterator[int], *, moves_itself: bool) -> None:
        for wrapper, passes_on in counting:
            fields = counters.fields(wrapper)
            if type(wrapper) is enumerate and (count := next(counts, None)) is not None:
                fields.count = count
            elif passes_on and not moves_itself and type(wrapper) is enumerate:
                fields.count += self._taken
            elif passes_on and not moves_itself and fields.step == 1 and not fields.next:
                self._set(fields, self._taken, self._taken, fields.stop)

    def _move_siblings(self, wrapper: Any, is_ours: IsOurs) -> None:
        """A `zip` has taken an item already from those that come before our iterator."""
        is_before = True
        for sibling in wrapper.__reduce__()[1]:
            if any(is_ours(source) or counters.is_calling(source) for source in counters.sources(sibling)):
                is_before = False
            elif type(sibling) in (*counters.SEQUENCE_ITERATORS, itertools.count) and is_before:
                self.problems.append(
                    "A `zip` around the loop has started from its first item again. Give it to run.steps(), as in "
                    "`run.steps(zip(range(count), loader))`."
                )
            elif type(sibling) in (*counters.SEQUENCE_ITERATORS, itertools.count):
                next(itertools.islice(sibling, self._taken, self._taken), None)


def inside_generator(iterator: object, generator: Scope, taken: int) -> None:
    """Move on an `enumerate` that a generator of the user's has put straight around a loader."""
    for wrapper, _ in counters.around(lambda source: source is iterator) if not _moves_itself([generator]) else ():
        if type(wrapper) is enumerate and wrapper.__reduce__()[1][0] is iterator:
            counters.fields(wrapper).count += taken


def cycles_around(iterator: object) -> list[str]:
    wrappers = counters.around(lambda source: source is iterator)
    return [
        f"The loop {iterators.REPEATS}" for one, passes_on in wrappers if type(one) is itertools.cycle and passes_on
    ]


def _moves_itself(scopes: Sequence[Scope]) -> bool:
    waiting = [scope for scope in scopes if scope.is_at_head]
    return any(moments.finds_its_way(scope, scope.loops[-1], moments.OF_STEPS) for scope in waiting)


def _next_counts(saved: SavedMoment, scopes: Sequence[Scope]) -> Iterator[int]:
    """For each loop that is asking an `enumerate` for an item, innermost first, the count that it is to get."""
    for scope in reversed(scopes):
        if scope.is_at_head and len((loop := scope.loops[-1]).targets) > 1:
            count = saved["targets"].get(scope.name_of(loop), {}).get(loop.targets[0])
            if type(count) is int:
                yield count + (scope.name_of(loop) in saved["between"])
