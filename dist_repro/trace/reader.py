"""Reads a trace as one history for each rank, in constant memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from dist_repro.errors import ReproError
from dist_repro.storage.folders import Folder
from dist_repro.trace import lines
from dist_repro.trace.lines import Record

T = TypeVar("T")


class Segment(NamedTuple):
    attempt: int
    first: int
    #: The step at which a later segment takes over, if one does.
    end: int | None
    stem: str


def ranks(home: Folder) -> list[int]:
    return [int(match[1]) for match in map(lines.RANK.fullmatch, (home / lines.FOLDER).names()) if match]


class History:
    """Where a resume has repeated steps, the later record counts: it is the one that led on."""

    def __init__(self, home: Folder, rank: int) -> None:
        self._folder = home / lines.FOLDER / lines.rank_folder(rank)
        matches = filter(None, map(lines.SEGMENT.fullmatch, self._folder.names()))
        found = sorted((int(match[1]), int(match[2]), match[0].removesuffix(".steps")) for match in matches)
        self.last_attempt = found[-1][0] if found else 0
        self.segments: list[Segment] = []
        end = None
        for attempt, first, stem in reversed(found):
            if end is None or first < end:
                self.segments.insert(0, Segment(attempt, first, end, stem))
                end = first

    def about(self, step: int) -> dict[str, Any]:
        """The seed, environment and layout under which a step was recorded. Empty if a kill cut that short."""
        segment = [self.segments[0], *(segment for segment in self.segments if segment.first <= step)][-1]
        line = next(self._folder.lines(f"{segment.stem}.steps"), b"")
        if not line.endswith(b"\n"):
            return {}
        try:
            about = dict(lines.unseal(line))
        except (TypeError, ValueError) as error:
            raise self._damaged(f"{segment.stem}.steps", error) from None
        if about.get("version") != lines.VERSION:
            raise ReproError(
                f"{self._folder.location} has trace format {about.get('version')!r}, and this release reads "
                f"{lines.VERSION}. Upgrade dist_repro."
            )
        return about

    def _damaged(self, name: str, error: Exception) -> ReproError:
        return ReproError(f"{self._folder.location}/{name} is damaged: {error}. Compare checkpoints instead.")

    def _from(self, start: int) -> list[Segment]:
        return [segment for segment in self.segments if segment.end is None or segment.end >= start]

    def steps(self, start: int = 0) -> Iterator[tuple[int, bytes]]:
        """Each step with its line, unparsed."""

        def of(segment: Segment) -> Iterator[tuple[int, bytes]]:
            first = max(start, segment.first)
            stop = None if segment.end is None else 1 + segment.end - segment.first
            wanted = itertools.islice(self._folder.lines(f"{segment.stem}.steps"), 1 + first - segment.first, stop)
            return zip(itertools.count(first), filter(_is_whole, wanted))

        return itertools.chain.from_iterable(map(of, self._from(start)))

    def _events(self, segment: Segment) -> Iterator[tuple[int, Record]]:
        name = f"{segment.stem}.events"
        try:
            for step, record in map(lines.unseal, filter(_is_whole, self._folder.lines(name))):
                if segment.end is None or step < segment.end:
                    yield step, record
                elif step == segment.end:
                    yield step, {kind: values for kind, values in record.items() if kind.startswith(lines.EARLY)}
        except FileNotFoundError:
            return
        except (AttributeError, TypeError, ValueError) as error:
            raise self._damaged(name, error) from None

    def events(self, start: int = 0) -> Iterator[tuple[int, Record]]:
        """The steps that have more than a line: states, details, notes and values logged between steps."""
        found = itertools.chain.from_iterable(map(self._events, self._from(start)))
        for step, group in itertools.groupby(found, key=lambda event: event[0]):
            merged: Record = {}
            for _, record in group:
                for kind, values in record.items():
                    merged.setdefault(kind, {}).update(values)
            if step >= start:
                yield step, merged


def _is_whole(line: bytes) -> bool:
    """A kill can cut the last line short."""
    return line[-1] == 10


class Follower(Generic[T]):
    """Looks steps up in rising order."""

    def __init__(self, items: Iterator[tuple[int, T]]) -> None:
        self._items = items
        self._next: tuple[int, T | None] | None = (-1, None)

    def at(self, step: int) -> T | None:
        while self._next is not None and self._next[0] < step:
            self._next = next(self._items, None)
        return self._next[1] if self._next is not None and self._next[0] == step else None
