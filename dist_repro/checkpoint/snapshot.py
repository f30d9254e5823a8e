"""Copies the bytes of a save, so that training can go on while they are written."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dist_repro.checkpoint.format import blobs
from dist_repro.checkpoint.format.blobs import Blob


class Snapshot:
    """Copies blobs into one block of memory. The block is reused, because fresh pages cost more than the copying."""

    def __init__(self) -> None:
        self._memory = blobs.allocate(0)

    def take(self, held: Mapping[str, Blob]) -> dict[str, Blob]:
        """Copies of the blobs, which stay valid until the next call."""
        size = sum(_padded(blob.size) for blob in held.values() if not blob.copied)
        if size > len(self._memory):
            self._memory = blobs.allocate(0)  # frees the old block first
            self._memory = blobs.allocate(size + size // 64)
        free = self._memory

        def copy(blob: Blob) -> Blob:
            nonlocal free
            place, free = free[: blob.size], free[_padded(blob.size) :]
            if blob.copy_to is not None:
                blob.copy_to(place)
            else:
                np.copyto(np.frombuffer(place, np.uint8), np.frombuffer(blob.read(), np.uint8))
            return blob._replace(read=lambda: place, copy_to=None, copied=True)

        return {name: blob if blob.copied else copy(blob) for name, blob in held.items()}

    def take_files(self, files: Mapping[str, Mapping[str, Blob]]) -> dict[str, dict[str, Blob]]:
        copies = self.take({name: blob for held in files.values() for name, blob in held.items()})
        return {
            file: {name: blob._replace(read=copies[name].read) for name, blob in held.items()}
            for file, held in files.items()
        }


def _padded(size: int) -> int:
    return size + -size % blobs.ALIGNMENT
