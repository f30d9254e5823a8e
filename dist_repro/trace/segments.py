"""The files of a rank's trace, which are read back as one history in constant memory.

Each start of a run writes a segment of its own, so no file is ever reopened.
"""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar, cast

from dist_repro.errors import ReproError
from dist_repro.storage.folders import Folder
from dist_repro.trace import lines
from dist_repro.trace.lines import Header, Record

T = TypeVar("T")


#: Bytes that may gather in memory: between two uploads to an object store, or while steps are being repeated.
_MAX_HELD = 1 << 22
_EVERY_STEP = frozenset(lines.EVERY_STEP)

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)


def _append(descriptor: int, data: bytearray) -> None:
    while data:
        del data[: os.write(descriptor, data)]


def _close(descriptors: dict[str, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


class Writer:
    """Appends one rank's records.

    Nothing is written before the first step, so a job that only reads a checkpoint leaves the trace alone.
    """

    def __init__(self, home: Folder, rank: int, attempt: int, about: Header, *, stay_open: bool) -> None:
        self._folder = home / lines.FOLDER / lines.rank_folder(rank)
        self._attempt = attempt
        self._header = lines.seal({"format": lines.FORMAT, "version": lines.VERSION, **about})
        self._segment: str | None = None
        self._held = {"events": bytearray(), "steps": bytearray()}
        self._stay_open = stay_open
        #: While it is set, records stay in memory. A new segment would take the place of the steps' first record.
        self.is_holding = False
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close, self._descriptors).atexit = False  # the last records are written at exit

    def add(self, step: int, record: Record, *, is_step: bool) -> None:
        if not _EVERY_STEP.issuperset(record):
            events = {kind: values for kind, values in record.items() if kind not in _EVERY_STEP}
            self._held["events"] += lines.seal([step, events])
        if is_step:
            if self._segment is None:
                self._segment = lines.segment(self._attempt, step)
                self._held["steps"] += self._header
            self._held["steps"] += lines.step_line(step, record)
        is_full = (
            is_step and (self.is_holding or self._folder.remote) and sum(map(len, self._held.values())) > _MAX_HELD
        )
        self.is_holding &= not is_full
        if is_full or not self._folder.remote:
            self.write()

    def write(self) -> None:
        if self._segment is not None and not self.is_holding:
            self._upload() if self._folder.remote else self._append()

    def _append(self) -> None:
        for suffix, held in self._held.items():
            if held:
                if suffix not in self._descriptors:
                    os.makedirs(self._folder.location, exist_ok=True)
                    path = os.path.join(self._folder.location, f"{self._segment}.{suffix}")
                    self._descriptors[suffix] = os.open(path, _APPEND, 0o666)
                _append(self._descriptors[suffix], held)
        if not self._stay_open:
            _close(self._descriptors)

    def _upload(self) -> None:
        """An object cannot be appended to, so there each upload is a segment of its own."""
        for suffix in ("events", "steps"):
            if held := self._held[suffix]:
                self._folder.write(f"{self._segment}.{suffix}", functools.partial(list, [bytes(held)]))
                held.clear()
        self._segment = None


class Segment(NamedTuple):
    attempt: int
    first: int
    #: The step at which a later segment takes over, if one does.
    end: int | None
    stem: str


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

    def about(self, step: int) -> Header:
        """The seed, environment and layout under which a step was recorded. Empty if a kill cut that short."""
        segment = [self.segments[0], *(segment for segment in self.segments if segment.first <= step)][-1]
        line = next(self._folder.lines(f"{segment.stem}.steps"), b"")
        if not line.endswith(b"\n"):
            return {}
        try:
            about = cast(Header, dict(lines.unseal(line)))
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


def histories(home: Folder) -> dict[int, History]:
    """Return the history of each rank that has recorded a step in a run's directory."""
    ranks = [int(match[1]) for match in map(lines.RANK.fullmatch, (home / lines.FOLDER).names()) if match]
    return {rank: history for rank in ranks if (history := History(home, rank)).segments}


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
