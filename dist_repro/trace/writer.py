"""Appends one rank's records to its trace. Each start of a run has files of its own, so none is ever reopened."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

from dist_repro.storage.folders import Folder
from dist_repro.trace import lines
from dist_repro.trace.lines import Record

#: In an object store, bytes that may gather between two saves before they are uploaded.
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
    """Nothing is written before the first step, so a job that only reads a checkpoint leaves the trace alone."""

    def __init__(self, home: Folder, rank: int, attempt: int, about: dict[str, Any], *, stay_open: bool) -> None:
        self._folder = home / lines.FOLDER / lines.rank_folder(rank)
        self._attempt = attempt
        self._header = lines.seal({"format": lines.FORMAT, "version": lines.VERSION, **about})
        self._segment: str | None = None
        self._held = {"events": bytearray(), "steps": bytearray()}
        self._stay_open = stay_open
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close, self._descriptors).atexit = False  # the last records are written at exit

    def add(self, step: int, record: Record, *, is_step: bool) -> None:
        if not _EVERY_STEP.issuperset(record):
            events = {kind: values for kind, values in record.items() if kind not in _EVERY_STEP}
            self._held["events"] += lines.seal([step, events])
        if is_step:
            if self._segment is None:
                self._open(step)
            self._held["steps"] += lines.step_line(step, record)
        if self._segment is not None and not self._folder.remote:
            self._write()
        elif is_step and sum(map(len, self._held.values())) > _MAX_HELD:
            self.upload()

    def _open(self, step: int) -> None:
        self._segment = lines.segment(self._attempt, step)
        self._held["steps"] += self._header

    def _write(self) -> None:
        for suffix, held in self._held.items():
            if held:
                if suffix not in self._descriptors:
                    os.makedirs(self._folder.location, exist_ok=True)
                    path = os.path.join(self._folder.location, f"{self._segment}.{suffix}")
                    self._descriptors[suffix] = os.open(path, _APPEND, 0o666)
                _append(self._descriptors[suffix], held)
        if not self._stay_open:
            _close(self._descriptors)

    def upload(self) -> None:
        """An object cannot be appended to, so there each upload is a segment of its own."""
        if self._folder.remote and self._segment is not None:
            for suffix in ("events", "steps"):
                if held := self._held[suffix]:
                    self._folder.write(f"{self._segment}.{suffix}", functools.partial(list, [bytes(held)]))
                    held.clear()
            self._segment = None
