"""Bytes that stay on disk until they are needed."""

from __future__ import annotations

import io
import mmap
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

#: A span of fewer bytes is quicker to read than to map.
_MAPPED = 1 << 16


class Span(NamedTuple):
    """Part of a file, or of bytes in memory. It is a tuple, so that a pickle cannot change it."""

    source: Path | bytes
    start: int
    size: int

    @classmethod
    def of(cls, source: Path | bytes) -> Span:
        return cls(source, 0, source.stat().st_size if isinstance(source, Path) else len(source))

    def part(self, start: int, size: int) -> Span:
        if not 0 <= start <= start + size <= self.size:
            raise ValueError("it is cut short")
        return Span(self.source, self.start + start, size)

    def view(self) -> memoryview:
        """Only the pages that are touched are read, and they are let go with the view."""
        if not isinstance(self.source, Path):
            return memoryview(self.source)[self.start : self.start + self.size]
        with self.source.open("rb", buffering=0) as file:
            if self.size < _MAPPED:
                return memoryview(os.pread(file.fileno(), self.size, self.start))
            skipped = self.start % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(file.fileno(), skipped + self.size, access=mmap.ACCESS_READ, offset=self.start - skipped)
        return memoryview(pages)[skipped:]

    def head(self, size: int) -> bytes:
        return bytes(self.part(0, min(size, self.size)).view())

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Stream(self))


class _Stream(io.RawIOBase):
    def __init__(self, span: Span) -> None:
        self._span, self._position = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._span.size}[whence]
        self._position = min(max(origin + offset, 0), self._span.size)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._span.part(self._position, min(len(buffer), self._span.size - self._position)).view()
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
