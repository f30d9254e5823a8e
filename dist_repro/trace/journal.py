"""Appends one rank's records to its trace. Each start of a run has files of its own, so none is ever reopened."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from dist_repro.storage.folders import Folder
from dist_repro.trace import lines
from dist_repro.trace.lines import Record

#: In an object store, bytes that may gather between two saves before they are uploaded.
_MAX_HELD = 1 << 22


def _append(path: Path, data: bytes) -> None:
    # No file stays open: a process may have a thousand virtual ranks.
    with open(path, "ab", buffering=0) as file:
        while data:
            data = data[file.write(data) :]


class Journal:
    """Nothing is written before the first step, so a job that only reads a checkpoint leaves the trace alone."""

    def __init__(self, home: Folder, rank: int, attempt: int, about: dict[str, Any]) -> None:
        self._folder = home / lines.FOLDER / lines.rank_folder(rank)
        self._attempt = attempt
        self._header = lines.seal({"format": lines.FORMAT, "version": lines.VERSION, **about})
        self._segment: str | None = None
        self._held = {"steps": bytearray(), "events": bytearray()}
        self._paths: dict[str, Path] = {}

    def add(self, step: int, record: Record, *, is_step: bool) -> None:
        if events := {kind: values for kind, values in record.items() if kind not in lines.EVERY_STEP}:
            self._held["events"] += lines.seal([step, events])
        if is_step:
            if self._segment is None:
                self._open(step)
            self._held["steps"] += lines.step_line(step, record)
        for suffix, path in self._paths.items():
            if held := self._held[suffix]:
                _append(path, bytes(held))
                held.clear()
        if is_step and sum(map(len, self._held.values())) > _MAX_HELD:
            self.upload()

    def _open(self, step: int) -> None:
        self._segment = lines.segment(self._attempt, step)
        self._held["steps"] += self._header
        if isinstance(folder := self._folder.location, Path):
            folder.mkdir(parents=True, exist_ok=True)
            self._paths = {suffix: folder / f"{self._segment}.{suffix}" for suffix in ("events", "steps")}

    def upload(self) -> None:
        """An object cannot be appended to, so there each upload is a segment of its own."""
        if self._folder.remote and self._segment is not None:
            for suffix in ("events", "steps"):
                if held := self._held[suffix]:
                    self._folder.write(f"{self._segment}.{suffix}", functools.partial(list, [bytes(held)]))
                    held.clear()
            self._segment = None
