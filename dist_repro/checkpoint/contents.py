"""A checkpoint in memory."""

from __future__ import annotations

import json
from typing import Any

from dist_repro.checkpoint import blobs, patches
from dist_repro.checkpoint.manifest import Manifest
from dist_repro.cluster.transport import Data


def serialize_state(base: Any, by_rank: list[Any]) -> bytes:
    return json.dumps({"base": base, "patches": by_rank}, separators=(",", ":")).encode()


def differing_entries(by_rank: list[Any], part: str = "state") -> list[str]:
    """The names of the entries whose state, or notes, are not the same on all ranks."""
    paths = (path for patch in by_rank for path, _ in patch)
    return sorted({path[1] for path in paths if path[:1] == ["entries"] and path[2:3] == [part]})


class Checkpoint:
    def __init__(self, where: str, manifest: Manifest, state: Data, tensors: Data) -> None:
        self.where = where
        self.manifest = manifest
        self.blobs = blobs.parse(tensors)
        self._state = json.loads(bytes(state))

    def differing(self, part: str) -> list[str]:
        return differing_entries(self._state["patches"], part)

    def tree(self, rank: int) -> Any:
        """What one rank saved."""
        return patches.apply(self._state["base"], self._state["patches"][rank])
