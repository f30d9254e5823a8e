"""A checkpoint in memory.

The ranks' trees are mostly equal, so the state file stores rank 0's tree once, and then a patch for each rank. Its
first line is `{"base": tree, "differing": {"state": names, "notes": names}}`, with the names of the entries that differ
between ranks. Then comes one line for each rank: a list of `[path, value]` replacements that turn `base` into its tree.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dist_repro.checkpoint import tree_diff, upgrade, verified_read
from dist_repro.checkpoint.blobs import Blob
from dist_repro.checkpoint.encoding import MAX_DEPTH, Decoder, Node, chunked_nodes
from dist_repro.checkpoint.manifest import Damaged, Manifest, nesting
from dist_repro.checkpoint.records import Differing, RankState
from dist_repro.errors import ReproError
from dist_repro.process.memory import Data
from dist_repro.storage.folders import Folder

#: A value's level takes up to three of JSON's, below a few of the tree's own.
_MAX_NESTING = 3 * MAX_DEPTH + 16


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def serialize_state(base: RankState, differing: Differing, by_rank: Sequence[Data]) -> bytes:
    """One line for what all ranks share and one for each, so that a rank parses two whatever their number."""
    return b"\n".join([compact({"base": base, "differing": differing}), *by_rank, b""])


@contextmanager
def well_formed(where: object) -> Iterator[None]:
    """Checksums show that the bytes are the ones written, not that dist_repro wrote them."""
    try:
        yield
    except (ReproError, ImportError):
        raise
    except Exception as error:
        raise ReproError(
            f"{where} matches its checksums, but its contents are not valid ({error!r:.200}). Use another checkpoint."
        ) from error


class _Blobs(dict[str, Blob]):
    """The arrays at hand. Others are looked up in the shard files."""

    def __init__(self, held: dict[str, Blob], indexes: Iterator[dict[str, Blob]]) -> None:
        super().__init__(held)
        self._indexes = indexes

    def __missing__(self, name: str) -> Blob:
        for index in self._indexes:
            self.update({other: blob for other, blob in index.items() if other not in self})
            if name in self:
                return self[name]
        raise KeyError(name)


class Checkpoint:
    def __init__(self, folder: Folder, manifest: Manifest, state: Data, held: dict[str, Blob]) -> None:
        self.where = str(folder.location)
        self.manifest = manifest
        self.blobs = _Blobs(held, (verified_read.index(folder, record) for record in manifest.shard_files))
        self._lines = bytes(state).split(b"\n")
        if len(self._lines) != manifest.world_size + 2:
            raise Damaged(f"{self.where} does not hold the state of {manifest.world_size} ranks")
        with well_formed(self.where):
            shared = self._line(0)
            self._base: RankState = shared["base"]
            self.differing: Differing = shared["differing"]

    def _line(self, number: int) -> Any:
        if nesting(self._lines[number]) > _MAX_NESTING:
            raise ReproError(f"{self.where} holds a value nested more than {MAX_DEPTH} deep. Use another checkpoint.")
        return json.loads(self._lines[number].decode())

    def tree(self, rank: int) -> RankState:
        """Return what one rank saved, in today's format."""
        with well_formed(self.where):
            return upgrade.to_current(tree_diff.apply(self._base, self._line(rank + 1)))

    @functools.cached_property
    def _chunks(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for rank in range(self.manifest.world_size):
            for node in chunked_nodes(self.tree(rank)):
                found.setdefault(node["whole"], []).append(node["chunk"])
        return found

    def decoder(self) -> Decoder:
        """Make only one: it hands the memory of large arrays over instead of copying it."""
        return Decoder(self.blobs, chunks=lambda whole: self._chunks[whole], hand_over=True)
