"""Copies a save's bytes into the host's memory: each array once, and only on a rank that needs it.

A blob is named by a checksum that only the host can compute. Ranks whose devices hold the same bytes find that out
from signatures. One of them copies and hashes the bytes, and tells the others the name.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from dist_repro.checkpoint import blobs
from dist_repro.checkpoint.blobs import Blob
from dist_repro.checkpoint.encoding import Encoder
from dist_repro.checkpoint.gathering import first_holders
from dist_repro.cluster.group import Cluster

T = TypeVar("T")


class Snapshot:
    """Copies blobs into one block of memory, so that training can go on while they are written.

    The block is reused, because fresh pages cost more than the copying.
    """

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


def offload(cluster: Cluster, call: str, encoder: Encoder, tree: T, into: Snapshot | None) -> T:
    """Collective: the tree with its final names. Without `into`, the bytes are only hashed, one blob at a time."""
    mine = {name: blob for name, blob in encoder.blobs.items() if blob.copy_to is not None}
    anywhere, of_first = cluster.agree(
        call, lambda: list(mine) if cluster.rank == 0 else bool(mine), lambda by_rank: [any(by_rank), by_rank[0]]
    )
    if not anywhere:
        return encoder.rename(tree, {}, {})
    owners: dict[str, int] = dict.fromkeys(of_first, 0)
    owners.update(cluster.agree(call, lambda: [name for name in mine if name not in owners], first_holders))
    own = {name: blob for name, blob in mine.items() if owners.get(name, cluster.rank) == cluster.rank}
    copies: dict[str, Blob] = {}
    checksums: dict[str, str] = {}

    def copy_and_hash() -> dict[str, str]:
        copies.update(into.take(own) if into else {})
        passing = Snapshot()
        for name, blob in own.items():
            checksums[name] = blobs.checksum((copies.get(name) or passing.take({name: blob})[name]).read())
        return {name: checksum for name, checksum in checksums.items() if name in owners}

    checksums.update(cluster.agree(call, copy_and_hash, _merged))
    return encoder.rename(tree, checksums, copies)


def _merged(by_rank: list[dict[str, str]]) -> dict[str, str]:
    return {name: checksum for theirs in by_rank for name, checksum in theirs.items()}
